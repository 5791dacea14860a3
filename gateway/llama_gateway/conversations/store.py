"""Keeps records of conversation text across restarts, within bounds of size and age.

The newest are in memory too. Losing one costs reading, and never an answer.
"""

import asyncio
import time
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from llama_gateway.config.settings import Settings
from llama_gateway.config.values import MIB
from llama_gateway.engine.host import Host
from llama_gateway.stored import change_time_ns, write_atomically
from llama_gateway.tasks import Background

FOLDER = "conversations"
CLEARED_MARK = "warm-cleared"
_MOST_IN_MEMORY, _MOST_ON_DISK, _MOST_FILES = 12 * MIB, 256 * MIB, 4000
_WRITES_PER_TIDYING = 50


class TextStore:
    """Records by name. `cache clear` deletes the files, from any process, and leaves a mark."""

    def __init__(
        self, settings: Callable[[], Settings], host: Host, background: Background
    ) -> None:
        self._settings, self._host, self._background = settings, host, background
        state_dir = settings().state_dir
        self._folder, self._mark = state_dir / FOLDER, state_dir / CLEARED_MARK
        self._clearing = self._last_clearing()
        self._recent: dict[str, tuple[float, bytes]] = {}
        """Each with the time of its last use, oldest first."""
        self._unwritten: dict[str, bytes | None] = {}
        """None stands for a file to delete."""
        self._writer: asyncio.Task[None] | None = None
        self._writes = 0

    def at_hand(self, name: str) -> bytes | None:
        """Returns a record if it is in memory."""
        used, data = self._recent.get(name, (0, None))
        return data if used >= self._oldest() else None

    async def get(self, name: str) -> bytes | None:
        self.notice_clearing()
        if data := self.at_hand(name) or self._unwritten.get(name):
            return data
        return await self._host.offload(partial(self._read, self._folder / f"{name}.json"))

    def put(self, name: str, data: bytes, *, may_write: bool) -> None:
        self._recent.pop(name, None)
        self._recent[name] = time.time(), data
        size = sum(len(kept) for _, kept in self._recent.values())
        while size > _MOST_IN_MEMORY or len(self._recent) > _MOST_FILES:
            size -= len(self._recent.pop(next(iter(self._recent)))[1])
        if may_write:
            self._write_later(name, data)

    def remove(self, name: str) -> None:
        self._recent.pop(name, None)
        if name in self._unwritten or (self._folder / f"{name}.json").exists():
            self._write_later(name, None)

    def notice_clearing(self) -> object:
        """Forgets everything if the cache was cleared. Returns a name for the last clearing."""
        if (clearing := self._last_clearing()) != self._clearing:
            self._clearing = clearing
            self._recent.clear()
            self._unwritten.clear()
        return clearing

    def read_all(self, prefix: str) -> Iterator[tuple[str, bytes]]:
        """Yields the records on disk whose names begin so, oldest first. It blocks."""
        for path, _, _ in self._files():
            if path.name.startswith(prefix) and (data := self._read(path)):
                yield path.stem, data

    def remove_files(self, model_name: str) -> None:
        """Deletes the files of one model, whose records' names hold its fingerprint. It blocks."""
        for path in self._folder.glob(f"*-{model_name}-*.json"):
            path.unlink(missing_ok=True)

    def tidy(self) -> None:
        """Deletes the files that are too old or too many. It blocks."""
        room = _MOST_ON_DISK
        for number, (path, used, size) in enumerate(reversed(self._files())):
            if (room := room - size) < 0 or number >= _MOST_FILES or used < self._oldest():
                with suppress(OSError):
                    path.unlink()

    async def written(self) -> None:
        """Waits for the writes that are under way."""
        if self._writer:
            await asyncio.wait([self._writer])

    def _write_later(self, name: str, data: bytes | None) -> None:
        self._unwritten[name] = data
        if not self._writer or self._writer.done():
            self._writer = self._background.spawn(self._write_all, "Keeping a conversation")

    async def _write_all(self) -> None:
        while self._unwritten:
            name, data = next(iter(self._unwritten.items()))
            await self._host.offload(partial(self._write, name, data, self._clearing))
            if self._unwritten.get(name, data) is data:
                self._unwritten.pop(name, None)

    def _write(self, name: str, data: bytes | None, clearing: object) -> None:
        path = self._folder / f"{name}.json"
        with suppress(OSError):  # The warm cache, in the same place, reports a full disk.
            if data:
                write_atomically(path, data)
            if not data or self._last_clearing() != clearing:
                path.unlink()
        self._writes += 1
        if not self._writes % _WRITES_PER_TIDYING:
            self.tidy()

    def _read(self, path: Path) -> bytes | None:
        with suppress(OSError):
            return path.read_bytes() if path.stat().st_mtime >= self._oldest() else None
        return None

    def _files(self) -> list[tuple[Path, float, int]]:
        files = []
        for path in self._folder.glob("*.json"):
            with suppress(OSError):
                files.append((path, (facts := path.stat()).st_mtime, facts.st_size))
        return sorted(files, key=lambda file: file[1])

    def _oldest(self) -> float:
        return time.time() - self._settings().limits.warm_cache_age

    def _last_clearing(self) -> int | None:
        with suppress(OSError):
            return change_time_ns(self._mark.stat())
        return None
