"""Finds other programs and builds their command lines, so that every argument stays text."""

import os
import re
import shutil
import sys
from collections.abc import Sequence
from pathlib import Path

from llama_gateway.errors import SetupError

_BATCH_SUFFIXES = (".bat", ".cmd")
# The last line of the batch file that npm, pnpm and yarn write names the real program.
_NPM_TARGET = re.compile(r'"%~?dp0%?\\([^"%]+)"\s+%\*')
_SPECIAL_TO_CMD = re.compile(r'[\s"&|<>^(),;=!]|^$')


def find_program(name: str) -> str | None:
    """Returns a program's path on PATH. Windows would look in the working folder first."""
    if sys.platform != "win32":
        return shutil.which(name)
    suffixes = os.environ.get("PATHEXT", ".COM;.EXE;.BAT;.CMD").lower().split(";")
    names = [name] if Path(name).suffix.lower() in suffixes else [name + end for end in suffixes]
    folders = [Path(folder.strip('"')) for folder in os.get_exec_path()]
    files = (folder / file for folder in folders if folder.is_absolute() for file in names)
    return next((str(file) for file in files if os.path.isfile(file)), None)  # noqa: PTH113


def command_for(argv: Sequence[str]) -> Sequence[str] | str:
    """Returns what to give `subprocess` in order to run `argv`.

    Windows runs a batch file through cmd.exe, which would obey `&` and `%` in an argument.
    """
    if sys.platform != "win32" or not argv[0].lower().endswith(_BATCH_SUFFIXES):
        return argv
    if program := program_behind(Path(argv[0])):
        return [*program, *argv[1:]]
    shell = Path(os.environ.get("SYSTEMROOT", "C:\\Windows"), "System32", "cmd.exe")
    return f'"{shell}" /d /v:off /s /c "{" ".join(quote_for_cmd(w, argv[0]) for w in argv)}"'


def program_behind(batch_file: Path) -> list[str] | None:
    """Returns the command that one of npm's batch files stands for."""
    if not (targets := _NPM_TARGET.findall(batch_file.read_text("utf-8", errors="replace"))):
        return None
    target = batch_file.parent.joinpath(*targets[-1].split("\\"))
    if target.suffix.lower() == ".exe":
        return [str(target)]
    beside = batch_file.with_name("node.exe")
    node = str(beside) if beside.exists() else find_program("node.exe")
    return [node, str(target)] if node and target.suffix in ("", ".js", ".mjs", ".cjs") else None


def quote_for_cmd(word: str, batch_file: str) -> str:
    """Quotes one argument of a batch file. No quoting protects a `%` or a line break."""
    if re.search(r"[%\r\n]", word):
        raise SetupError(
            f"{batch_file} is a batch file, and cmd.exe would not pass {word[:60]!r} on as text. "
            "Name the program itself, or leave out the % and the line breaks."
        )
    if not _SPECIAL_TO_CMD.search(word):
        return word
    doubled = re.sub(r'(\\*)("|$)', lambda found: 2 * found[0], word)
    return f'"{doubled}"'
