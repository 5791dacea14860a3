"""From a file or pasted flags, the environment and the command line to checked settings."""

import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import platformdirs
from pydantic import ValidationError
from pydantic_core import ErrorDetails

from llama_gateway.config.document import Document
from llama_gateway.config.imports.kinds import refuse_foreign
from llama_gateway.config.layers import VARIABLE_PREFIX, layer, merge_layers
from llama_gateway.config.pasted import parse_pasted
from llama_gateway.config.recipes import STARTER, recipes
from llama_gateway.config.settings import KeyProblem, Settings
from llama_gateway.errors import ConfigError
from llama_gateway.stored import APP_NAME


def user_config_path() -> Path:
    return platformdirs.user_config_path(APP_NAME, appauthor=False) / "config.yaml"


def find_config(name: str | None) -> Path:
    """Returns the config file to use.

    The working folder is never searched, since a config names a program to run.
    """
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

    def load(self, document: Document | None = None) -> Settings:
        """Reads and checks the settings.

        `document` is an edit of the file that is not written yet.
        """
        if self.file and not document:
            refuse_foreign(self.file)
            document = Document.read(self.file)
        flags = layer(self.pasted, "Pasted flags")
        flags |= layer({"listen": self.listen}, "--listen") if self.listen else {}
        keys, origins = merge_layers(flags, document.values() if document else {})
        folder = self.file.parent if self.file else Path.cwd()

        def origin(path: Sequence[str]) -> str:
            given = origins.get(tuple(path[:1])) or origins.get(tuple(path[:2]))
            return given or (document.locate(path) if document else "Settings")

        try:
            return Settings.model_validate(keys, context={"folder": folder, "origin": origin})
        except ValidationError as error:
            problems = [_describe(problem, origin) for problem in error.errors()]
            raise ConfigError("\n".join(problems)) from None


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
