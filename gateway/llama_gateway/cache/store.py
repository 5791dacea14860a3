"""The warm cache's files. A file's name holds all that is known of it, so there is no index."""

import os
import re
import secrets
import time
import zlib
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

_FORMAT = "warm-v1"
_NAME = re.compile(r"(\w+)-(\d+)-(\w+)-(\d+)-([0-9a-f]{8})\.slot")
_ABANDONED_AFTER = 600


@dataclass(frozen=True)
class SlotFile:
    path: Path
    key: str
    messages: int
    conversation: str
    """A fingerprint of those messages."""
    tokens: int
    checksum: str
    used: float
    size: int

    @classmethod
    def at(cls, path: Path) -> "SlotFile | None":
        if match := _NAME.fullmatch(path.name):
            key, messages, conversation, tokens, checksum = match.groups()
            with suppress(OSError):  # Another gateway may have just removed it.
                stat = path.stat()
                facts = (int(messages), conversation, int(tokens), checksum)
                return cls(path, key, *facts, stat.st_mtime, stat.st_size)
        return None

    def is_intact(self) -> bool:
        try:
            return _checksum(self.path) == self.checksum
        except OSError:
            return False

    def remove(self) -> None:
        with suppress(OSError):
            self.path.unlink()


class SlotFolder:
    def __init__(self, state_dir: Path) -> None:
        self.path = state_dir / _FORMAT

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True, mode=0o700)

    def files(self, key: str = "") -> list[SlotFile]:
        return [file for path in self.path.glob(f"{key}*.slot") if (file := SlotFile.at(path))]

    def new_partial(self) -> Path:
        self.create()
        return self.path / f"{secrets.token_hex(8)}.partial"

    def commit(self, partial: Path, name: tuple[str, int, str, int], used: float) -> SlotFile:
        path = self.path / f"{'-'.join(map(str, name))}-{_checksum(partial)}.slot"
        partial.chmod(0o600)
        os.utime(partial, (used, used))
        if not (file := SlotFile.at(partial.replace(path))):
            raise FileNotFoundError(path)
        return file

    def trim(self, limit: int) -> None:
        """Keep the most recently used files that fit, of all models together."""
        for file in sorted(self.files(), key=lambda file: -file.used):
            if file.size > limit:
                file.remove()
            else:
                limit -= file.size
        for partial in self.path.glob("*.partial"):
            with suppress(OSError):
                if time.time() - partial.stat().st_mtime > _ABANDONED_AFTER:
                    partial.unlink()


def _checksum(path: Path) -> str:
    checksum = 0
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            checksum = zlib.crc32(block, checksum)
    return f"{checksum:08x}"
