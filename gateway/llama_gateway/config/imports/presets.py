"""A file of llama-server's --models-preset."""

import configparser
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Protocol

from llama_gateway.config.document import read_text
from llama_gateway.config.engine_variables import absorb_variables
from llama_gateway.config.flags import Flag, canonical, find, flatten
from llama_gateway.config.imports.imported import Imported
from llama_gateway.config.values import is_off
from llama_gateway.errors import ConfigError

_SHARED, _HEADLESS = "*", "default"
_FOR_THE_ROUTER = ("load-on-startup", "stop-timeout", "dedup-cache-models", "tags")


class FlagSpec(Protocol):
    @property
    def takes_value(self) -> bool: ...
    @property
    def help(self) -> str: ...


def read_presets(path: Path, known: Mapping[str, FlagSpec]) -> Imported:
    """`known` are the engine's flags, which tell a switch from a value."""
    sections, imported = _sections(path), Imported()
    shared = sections.pop(_SHARED, {})
    sections[_HEADLESS].pop("version", None)
    startup = []
    for name, own in sections.items():
        if name == _HEADLESS and not own:
            continue
        given, variables = _flags_of([*shared.items(), *own.items()], known)
        if not find(given, "--model", "--hf-repo"):
            given += _implied_model(name, path.parent)
        words = [*(f"{key}={value}" for key, value in variables.items()), *flatten(given)]
        if not imported.add_command(name, words, path.parent, {}):
            continue
        for key, value in (shared | own).items():
            if key == "load-on-startup":
                startup += [] if _is_false(value) else [name]
            elif key in _FOR_THE_ROUTER:
                imported.leave_out(f"{name}: {key}")
    if startup:
        imported.make_default(startup[0])
    for name in startup[1:]:
        imported.leave_out(f"{name}: load-on-startup", "only the first chat model loads at start")
    return imported


def _flags_of(
    pairs: list[tuple[str, str]], known: Mapping[str, FlagSpec]
) -> tuple[list[Flag], dict[str, str]]:
    """Also the variables that stand for no known flag."""
    flags: dict[str, Flag | None] = {}
    variables = {}
    for key, value in pairs:
        if key in _FOR_THE_ROUTER:
            continue
        if spelling := _spelling(key, known):
            flags[_meaning(spelling, known)] = _flag(spelling, value, known)
        else:
            variables[key] = value
    return [flag for flag in flags.values() if flag], variables


def _sections(path: Path) -> dict[str, dict[str, str]]:
    parser = configparser.ConfigParser(
        delimiters=("=",),
        inline_comment_prefixes=(";", "#"),
        strict=False,
        interpolation=None,
        default_section="",
    )
    parser.optionxform = _key  # type: ignore[assignment,method-assign]
    lines = [line.strip() for line in read_text(path)[0].rstrip("\x1a").splitlines()]
    try:
        parser.read_file([f"[{_HEADLESS}]", *lines])
    except configparser.ParsingError as error:
        line = error.errors[0][0] - 1
        raise ConfigError(f"{path}:{line}: expected `key = value` or `[name]`") from None
    return {
        name.strip(): {
            key: re.sub(r'^"(.*)"$', r"\1", value) for key, value in parser[name].items()
        }
        for name in parser.sections()
    }


def _key(text: str) -> str:
    """Case matters in a variable, and in the CPU masks' flags: `C` is not `c`."""
    return text if "_" in text or re.fullmatch(r"-?C[rbd]*", text) else text.lower()


def _spelling(key: str, known: Mapping[str, FlagSpec]) -> str | None:
    if not re.fullmatch(r"[A-Z]+(_[A-Z0-9]+)+", key):
        key = key.lstrip("-")
        return f"-{key}" if f"-{key}" in known or canonical(f"-{key}") != f"-{key}" else f"--{key}"
    stated = (s for s, spec in known.items() if f"(env: {key})" in spec.help and "-no-" not in s)
    implied = (flag.spelling for flag in absorb_variables([], {key: "1"})[0])
    return max(stated, key=len, default=None) or next(implied, None)


def _meaning(spelling: str, known: Mapping[str, FlagSpec]) -> str:
    """The same for all spellings of an option, so that a model's own beats the shared one."""
    name = canonical(spelling)
    spec = known.get(spelling) or known.get(name)
    return spec.help if spec else name.replace("--no-", "--")


def _is_false(value: str) -> bool:
    return is_off(value) or value.lower() in ("0", "disabled")


def _flag(spelling: str, value: str, known: Mapping[str, FlagSpec]) -> Flag | None:
    spec = known.get(spelling) or known.get(canonical(spelling))
    if spec.takes_value if spec else value.lower() not in ("true", "false", "on", "off"):
        return Flag.of(spelling, value)
    if not _is_false(value):
        return Flag(spelling)
    name = canonical(spelling)
    opposite = f"--{name[5:]}" if name.startswith("--no-") else f"--no-{name.lstrip('-')}"
    # Newer builds spell this one otherwise, which the launch plan sees to.
    return Flag(opposite) if opposite in known or opposite == "--no-mmap" else None


def _implied_model(name: str, folder: Path) -> list[Flag]:
    """A section may be named for a model of the hub, or of --models-dir."""
    if re.fullmatch(r"[\w.-]+/[\w.-]+(:[\w.-]+)?", name):
        return [Flag.of("--hf-repo", name)]
    files = (place / f"{name}.gguf" for place in (folder, folder / "models"))
    return [Flag.of("--model", file) for file in files if file.is_file()][:1]
