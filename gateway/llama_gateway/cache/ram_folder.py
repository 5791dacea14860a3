"""The folders in a tmpfs that hold each running engine's saved states. Everything here blocks.

A folder is locked for as long as its engine runs. Its files outlive a killed gateway, so the next
launch of the same model takes the folder up, and any other launch moves what it holds to disk.
"""

import os
import shutil
import stat
import sys
import time
from collections.abc import Iterator
from contextlib import suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from llama_gateway.cache.files import StoredState
from llama_gateway.stored import fingerprint

_PREFIX = "llama-gateway-"
# A killed gateway with another `state_dir` has this many seconds to come back for its files.
_FOREIGN_GRACE = 3600
if sys.platform == "win32":
    _USER = 0
else:
    _USER = os.getuid()


class RamFolder:
    """One locked folder."""

    def __init__(self, path: Path) -> None:
        """Raises `Timeout` if a running engine has the folder, and `OSError` if it is not ours."""
        self.path = path
        self.ensure()
        self._lock = FileLock(path / "lock", thread_local=False)
        self._lock.acquire(blocking=False)

    @classmethod
    def open(cls, ram_dir: Path, state_dir: Path, key: str) -> "RamFolder":
        """Locks a folder for the states with this key: the one that was left, or a new one."""
        for number in count():
            path = ram_dir / f"{_prefix(state_dir)}{key}-{number}"
            if not os.path.lexists(path) or _is_private(path):
                with suppress(Timeout):
                    return cls(path)
        raise AssertionError

    def ensure(self) -> None:
        """Makes the folder if it is missing. systemd empties /dev/shm when its user logs out."""
        self.path.mkdir(mode=0o700, exist_ok=True)
        if not _is_private(self.path):
            raise PermissionError(f"{self.path} belongs to another user")

    def read_states(self) -> list[StoredState]:
        """Returns the whole states, and removes what a crash left half written."""
        found = filter(None, map(StoredState.read, self.path.glob("*.json")))
        states = [state for state in found if state.is_untouched()]
        kept = {self.path / "lock", *(p for state in states for p in (state.path, state.record))}
        for path in set(self.path.iterdir()) - kept:
            path.unlink(missing_ok=True)
        return states

    def release(self) -> None:
        """Leaves the files for the next launch, or for `abandoned`."""
        self._lock.release()

    def remove(self) -> None:
        shutil.rmtree(self.path, ignore_errors=True)
        self.release()


def folders(ram_dir: Path | None, state_dir: Path) -> list[Path]:
    """Returns the folders of gateways with this `state_dir`, whether they run or not."""
    return list(filter(_is_private, ram_dir.glob(f"{_prefix(state_dir)}*"))) if ram_dir else []


def abandoned(ram_dir: Path | None, state_dir: Path) -> Iterator[RamFolder]:
    """Locks and yields each folder of this `state_dir` that no running engine has.

    Old ones of the user's other gateways are removed on the way, since nobody else may do that.
    """
    for path in filter(_is_private, ram_dir.glob(f"{_PREFIX}*") if ram_dir else ()):
        with suppress(Timeout, OSError):
            if path.name.startswith(_prefix(state_dir)):
                yield RamFolder(path)
            elif time.time() - path.stat().st_mtime > _FOREIGN_GRACE:
                RamFolder(path).remove()


def _prefix(state_dir: Path) -> str:
    return f"{_PREFIX}{fingerprint(state_dir, _USER)}-"


def _is_private(path: Path) -> bool:
    """Tells whether this is a folder that only we can use. Anyone can write to /dev/shm."""
    with suppress(OSError):
        facts = path.lstat()
        return stat.S_ISDIR(facts.st_mode) and facts.st_uid == _USER and not facts.st_mode & 0o077
    return False
