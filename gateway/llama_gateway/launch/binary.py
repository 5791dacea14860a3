"""What one llama-server binary can do, learned by asking it."""

import os
import re
import subprocess
from pathlib import Path
from typing import Literal

from pydantic import BaseModel

from llama_gateway.config.flags import canonical
from llama_gateway.errors import SetupError
from llama_gateway.state import file_identity, fingerprint, read_record, write_record

_HELP_LINE = re.compile(r"((?:--?[A-Za-z][\w.-]*, +)*--?[A-Za-z][\w.-]*)(?: (\S.*?))?(?: {2,}|$)")


class FlagSpec(BaseModel, frozen=True):
    takes_value: bool
    help: str


class Binary(BaseModel, frozen=True):
    version: Literal[1] = 1
    path: Path
    identity: str
    build: str
    flags: dict[str, FlagSpec]

    def spelling(self, name: str) -> str | None:
        """How this build spells the flag with this canonical name, if it has it."""
        if name in self.flags:
            return name
        return max((s for s in self.flags if canonical(s) == name), key=len, default=None)

    def has(self, name: str) -> bool:
        return self.spelling(name) is not None

    def mentions(self, name: str, word: str) -> bool:
        """Whether the flag's help offers this value."""
        spec = self.flags.get(self.spelling(name) or "")
        return bool(spec and word in re.findall(r"[\w+-]+", spec.help))


def child_environment(extra: dict[str, str] | None = None) -> dict[str, str]:
    """The engine obeys LLAMA_* variables silently, and has no use for the hub's token."""
    inherited = {
        name: value
        for name, value in os.environ.items()
        if not name.upper().startswith("LLAMA_") and name != "HF_TOKEN"
    }
    return inherited | {"GGML_NO_BACKTRACE": "1"} | (extra or {})


def ask(
    path: Path, *flags: str, env: dict[str, str] | None = None, folder: Path | None = None
) -> tuple[int, str]:
    """Run the binary with flags that make it print and exit."""
    try:
        result = subprocess.run(
            [path, *flags],
            env=child_environment(env),
            cwd=folder,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            timeout=120,
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        cause = error.strerror if isinstance(error, OSError) else "it did not answer"
        raise SetupError(f"Cannot run {path}: {cause}. Point `engine` at llama-server.") from None
    return result.returncode, result.stdout.decode(errors="replace")


def parse_help(text: str) -> dict[str, FlagSpec]:
    flags: dict[str, FlagSpec] = {}
    for entry in re.split(r"\n(?=-)", text.replace("\r\n", "\n")):
        match = _HELP_LINE.match(entry.partition("\n")[0])
        if match and "has been removed" not in entry:
            spec = FlagSpec(takes_value=bool(match[2]), help=" ".join(entry.split()))
            flags |= dict.fromkeys(re.split(r", +", match[1]), spec)
    return flags


def inspect_binary(path: Path, state_dir: Path) -> Binary:
    try:
        identity = fingerprint(file_identity(path), *map(file_identity, _libraries(path)))
    except OSError as error:
        raise SetupError(
            f"Cannot use the engine {path}: {error.strerror}. Point `engine` at llama-server, or "
            "remove the key to have one installed."
        ) from None
    record = state_dir / "engines" / f"{identity}.json"
    if known := read_record(record, Binary):
        return known.model_copy(update={"path": path})
    output = ask(path, "--help")[1]
    flags = parse_help(output)
    if not {"--host", "--port"} <= flags.keys():
        said = "\n".join(output.splitlines()[-5:])
        raise SetupError(f"{path} does not answer --help as llama-server does. It said:\n{said}")
    build = re.search(r"version: (.*)", ask(path, "--version")[1])
    binary = Binary(path=path, identity=identity, build=build[1] if build else "", flags=flags)
    write_record(record, binary)
    return binary


def _libraries(path: Path) -> list[Path]:
    """Most of the engine lives in these, which a rebuild can change without the binary."""
    folder = path.resolve().parent
    found = [*folder.glob("*llama*.*"), *folder.parent.glob("lib/libllama*")]
    shared = [file for file in found if {".so", ".dll", ".dylib"} & set(file.suffixes)]
    return sorted(file for file in shared if file.exists())
