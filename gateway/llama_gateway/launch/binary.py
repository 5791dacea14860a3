"""What one llama-server binary can do, learned by asking it."""

import os
import re
import subprocess
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Literal

from pydantic import BaseModel, Field

from llama_gateway.config.flags import canonical
from llama_gateway.errors import SetupError
from llama_gateway.launch.capabilities import Capabilities
from llama_gateway.launch.failures import windows_exit
from llama_gateway.programs import command_for
from llama_gateway.stored import cache_dir, file_identity, fingerprint, read_record, write_record

_HELP_LINE = re.compile(r"((?:--?[A-Za-z][\w.-]*, +)*--?[A-Za-z][\w.-]*)(?: (\S.*?))?(?: {2,}|$)")
_CONFIG_HOME = "APPDATA" if sys.platform == "win32" else "XDG_CONFIG_HOME"


class FlagSpec(BaseModel, frozen=True):
    """What the engine's help says of one flag."""

    takes_value: bool
    help: str


class Binary(BaseModel, frozen=True):
    """One llama-server program, with its version, its flags and its capabilities."""

    version: Literal[1] = 1
    path: Path
    identity: str
    build: str
    flags: dict[str, FlagSpec]
    subcommand: tuple[str, ...] = ()
    """`serve`, for the single program `llama`."""
    can: Capabilities = Field(Capabilities(), exclude=True)
    notice: str | None = Field(None, exclude=True)
    """Why the gateway installed this build and not a faster one, if it did."""

    @property
    def command(self) -> list[str]:
        return [str(self.path), *self.subcommand]

    def spelling(self, name: str) -> str | None:
        """Returns how this build spells the flag with this canonical name, if it has it."""
        if name in self.flags:
            return name
        return max((s for s in self.flags if canonical(s) == name), key=len, default=None)

    def has(self, name: str) -> bool:
        return self.spelling(name) is not None

    def mentions(self, name: str, word: str) -> bool:
        """Whether the flag's help offers this value."""
        return word in re.findall(r"[\w+-]+", self._help(name))

    def default_of(self, name: str, otherwise: float) -> float:
        stated = re.search(r"\(default: (\d+(?:\.\d+)?)", self._help(name))
        return float(stated[1]) if stated else otherwise

    def _help(self, name: str) -> str:
        spec = self.flags.get(self.spelling(name) or "")
        return spec.help if spec else ""


def child_environment(extra: dict[str, str] | None = None) -> dict[str, str]:
    """Returns the variables for an engine, without those that it should not see.

    The engine obeys LLAMA_* variables and its config.ini silently, and needs no hub token.
    """
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("LLAMA_") and name != "HF_TOKEN"
    }
    env = inherited | {"GGML_NO_BACKTRACE": "1"} | (extra or {})
    folder = env.get(_CONFIG_HOME) or f"{env.get('HOME') or Path.home()}/.config"
    if os.path.lexists(f"{folder}/llama.cpp/config.ini"):  # Only then: drivers look there too.
        env[_CONFIG_HOME] = str(cache_dir() / "no-config")
    return env


def ask(
    command: Sequence[str],
    *flags: str,
    env: dict[str, str] | None = None,
    folder: Path | None = None,
) -> tuple[int, str]:
    """Runs the binary with flags that make it print and exit. Returns its exit code and output."""
    try:
        result = subprocess.run(
            command_for([*command, *flags]),
            env=child_environment(env),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else "it did not answer"
        problem = f"Cannot run {command[0]}: {cause}. Point `engine` at llama-server."
        raise SetupError(problem) from None
    return result.returncode, result.stdout.decode(errors="replace")


def parse_help(text: str) -> dict[str, FlagSpec]:
    """Returns each spelling of each flag in the text of `--help`."""
    flags: dict[str, FlagSpec] = {}
    for entry in re.split(r"\n(?=-)", text.replace("\r\n", "\n")):
        match = _HELP_LINE.match(entry.partition("\n")[0])
        if match and "has been removed" not in entry:
            spec = FlagSpec(takes_value=bool(match[2]), help=" ".join(entry.split()))
            flags |= dict.fromkeys(re.split(r", +", match[1]), spec)
    return flags


def inspect_binary(path: Path, state_dir: Path) -> Binary:
    """Returns what a binary says of itself. That is stored until its files change."""
    try:
        identity = fingerprint(file_identity(path), *map(file_identity, _libraries(path)))
        is_wrapper = _is_script(path)
    except OSError as error:
        raise SetupError(
            f"Cannot use the engine {path}: {error.strerror}. Point `engine` at llama-server, or "
            "remove the key to have one installed."
        ) from None
    record = state_dir / "engines" / f"{identity}.json"
    known = read_record(record, Binary)
    if known and not is_wrapper:
        return known.model_copy(update={"path": path})
    binary = _question(path, identity)
    if not is_wrapper:
        write_record(record, binary)
    elif not known or (known.build, known.flags) != (binary.build, binary.flags):
        # A record that still holds keeps its identity, which names other stored files.
        behind = fingerprint(identity, binary.build, sorted(binary.flags))
        return binary.model_copy(update={"identity": behind})
    return binary


def _question(path: Path, identity: str) -> Binary:
    for subcommand in ((), ("serve",)):
        command = [str(path), *subcommand]
        status, output = ask(command, "--help")
        if {"--host", "--port"} <= (flags := parse_help(output)).keys():
            version = re.search(r"version: (.*)", ask(command, "--version")[1])
            build = version[1] if version else ""
            return Binary(
                path=path, identity=identity, build=build, flags=flags, subcommand=subcommand
            )
        if not re.search(r"^\s+serve\s", output, re.MULTILINE) and path.stem != "llama":
            break
    if failure := windows_exit(status):
        raise SetupError(f"{path} does not run. {failure}")
    said = "\n".join(output.splitlines()[-5:])
    raise SetupError(f"{path} does not answer --help as llama-server does. It said:\n{said}")


def _is_script(path: Path) -> bool:
    """Tells whether a program is a wrapper script.

    The build behind one can change while its file does not, so it is asked every time.
    """
    with path.open("rb") as file:
        return file.read(2) == b"#!" or path.suffix.lower() in (".bat", ".cmd")


def _libraries(path: Path) -> list[Path]:
    """Returns llama.cpp's libraries beside a program.

    Most of the engine lives in these, which a rebuild can change without the binary.
    """
    folder = path.resolve().parent
    found = [*folder.glob("*llama*.*"), *folder.parent.glob("lib/libllama*")]
    shared = [file for file in found if {".so", ".dll", ".dylib"} & set(file.suffixes)]
    return sorted(file for file in shared if file.exists())
