"""From a file or pasted flags, the environment and the command line to checked settings."""

import os
import shutil
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llama_gateway.config.document import Document, parse_mapping, plain
from llama_gateway.config.pasted import parse_pasted
from llama_gateway.config.recipes import STARTER, recipes
from llama_gateway.config.settings import KeyProblem, Settings
from llama_gateway.errors import ConfigError
from llama_gateway.state import APP_NAME

VARIABLE_PREFIX = "LLAMA_GATEWAY_"
_MAPPINGS = ("limits", "models", "aliases")


def user_config_path() -> Path:
    return platformdirs.user_config_path(APP_NAME, appauthor=False) / "config.yaml"


def find_config(name: str | None) -> Path:
    """The file to use. The working directory is never searched: a config names a program."""
    name = name or os.environ.get(f"{VARIABLE_PREFIX}CONFIG")
    if not name:
        return user_config_path() if user_config_path().exists() else recipes()[STARTER]
    if name in recipes():
        return recipes()[name]
    path = Path(os.path.expanduser(name)).absolute()  # noqa: PTH111
    if not path.exists():
        raise ConfigError(f"{name} is neither a file nor a recipe. Recipes: {', '.join(recipes())}")
    return path


@dataclass(frozen=True)
class ConfigSource:
    """Where settings come from. It can be loaded again when the file changes."""

    file: Path | None = None
    pasted: Mapping[str, Any] = field(default_factory=dict)
    listen: str | None = None

    @classmethod
    def choose(
        cls, config: str | None, flags: Sequence[str] = (), listen: str | None = None
    ) -> "ConfigSource":
        if not flags:
            return cls(find_config(config), listen=listen)
        if config:
            raise ConfigError("Give --config or pasted flags, not both. Flags can go in `args`.")
        pasted = parse_pasted(flags, Path.cwd())
        if pasted.hub_token:
            os.environ["HF_TOKEN"] = pasted.hub_token  # Where the hub's client looks for it.
        return cls(pasted=pasted.keys, listen=listen)

    def load(self) -> Settings:
        document = Document.read(self.file) if self.file else None
        keys = document.values() if document else {}
        origins: dict[str, str] = {}
        for key, value in _variables().items():
            merges = key == "limits" and isinstance(keys.get(key), dict)
            keys[key] = keys[key] | value if merges else value
            origins[key] = VARIABLE_PREFIX + key.upper()
        for key, value in self.pasted.items():
            keys[key], origins[key] = value, "Pasted flags"
        if self.listen:
            keys["listen"], origins["listen"] = self.listen, "--listen"
        folder = self.file.parent if self.file else Path.cwd()

        def origin(path: Sequence[str]) -> str:
            return origins.get(path[0]) or (document.locate(path) if document else "Settings")

        try:
            return Settings.model_validate(keys, context={"folder": folder, "origin": origin})
        except ValidationError as error:
            problems = [_describe(problem, origin) for problem in error.errors()]
            raise ConfigError("\n".join(problems)) from None


def _variables() -> dict[str, Any]:
    keys: dict[str, Any] = {}
    for key in Settings.model_fields:
        name = VARIABLE_PREFIX + key.upper()
        if not (text := os.environ.get(name, "").strip()):
            continue
        if key in _MAPPINGS:
            keys[key] = plain(parse_mapping(text, name))
        elif key in ("engine", "state_dir") and not text.startswith("~"):
            # A variable's path starts from the working directory, not from the file.
            keys[key] = Path((key == "engine" and shutil.which(text)) or text).absolute()
        else:
            keys[key] = text
    return keys


def _describe(problem: ErrorDetails, origin: Callable[[Sequence[str]], str]) -> str:
    cause = problem.get("ctx", {}).get("error")
    path = [*map(str, problem["loc"]), *(cause.path if isinstance(cause, KeyProblem) else ())]
    if cause:
        message = str(cause)
    elif path == ["models"]:
        message = "name at least one model, like this:\nmodels:\n  NAME:\n    model: FILE.gguf"
    elif problem["type"] == "missing":
        message = "this key is required; add it"
    elif problem["type"] in ("model_type", "dict_type"):
        message = "expected `key: value` lines, indented below it"
    else:
        message = problem["msg"].replace("Input should", "the value should")
    return f"{origin(path)}: {'.'.join(path)}: {message}"
