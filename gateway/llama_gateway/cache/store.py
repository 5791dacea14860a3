"""The folder of saved states, for all models. Other gateways and commands may be using it too."""

import math
import secrets
import shutil
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from llama_gateway.cache import policy, thread_tools, version_1
from llama_gateway.cache.files import StoredState
from llama_gateway.cache.ledger import Ledger
from llama_gateway.cache.states import State
from llama_gateway.config.settings import Settings
from llama_gateway.config.values import GIB
from llama_gateway.dialects.wire import Json

_FOLDER = "warm-v2"
_MOST_AUTOMATIC = 64 * GIB
_MOST_RESERVED = 4 * GIB
# A file with no record may be one that another gateway is still writing.
_ABANDONED_AFTER = 600


class NoRoom(Exception):
    """Its message names the limit."""


class _Stray(NamedTuple):
    """A file of the first format, or one whose record is missing or damaged."""

    path: Path
    size: int
    used: float

    def remove(self) -> None:
        for path in (self.path, self.path.with_suffix(".json")):
            with suppress(OSError):
                path.unlink()


class Store:
    """Only `states` and `old_files` are for the event loop. The rest blocks, and is for threads."""

    def __init__(self, settings: Callable[[], Settings]) -> None:
        self._settings = settings
        self._state_dir = state_dir = settings().state_dir
        self.folder = state_dir / _FOLDER
        self._ledger = Ledger(state_dir)
        self._lock = threading.RLock()
        # These are replaced and never changed, so they can be read without the lock.
        self._states: dict[str, StoredState] = {}
        self._strays: list[_Stray] = []
        self._keys: dict[str, tuple[str, str]] = {}

    def states(self, key: str | None = None) -> list[StoredState]:
        return [state for state in self._states.values() if key in (None, state.key)]

    def old_files(self, key: str) -> list[version_1.OldFile]:
        named = (version_1.OldFile.at(stray.path) for stray in self._strays)
        return [file for file in named if file and file.key == key]

    def launched(self, model: str, key: str, old_key: str) -> None:
        """The model's files with any other key are of no use now."""
        self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        self._keys = self._keys | {model: (key, old_key)}
        self.tidy()

    def refresh(self) -> None:
        with self._lock:
            states, strays = {}, []
            old = (self._state_dir / version_1.FOLDER).glob("*")
            for path in (*self.folder.glob("*.slot"), *old):
                if state := self._states.get(path.name) or self._read(path):
                    states[path.name] = state
                    continue
                with suppress(OSError):
                    strays.append(_Stray(path, (stat := path.stat()).st_size, stat.st_mtime))
            self._states, self._strays = states, strays

    def tidy(self) -> None:
        with self._lock:
            self.refresh()
            now, age = time.time(), self._settings().limits.warm_cache_age
            abandoned = [s for s in self._strays if not version_1.OldFile.at(s.path)]
            self.remove(s for s in abandoned if now - s.used > _ABANDONED_AFTER)
            self.remove(item for item in self._items() if now - item.used > age)
            items = self._ranked(now)
            excess = min(self._excess(0), sum(size for _, size, _ in items))
            self.remove(policy.evictions(items, excess, math.inf) or ())

    def make_room(self, state: State, read_speed: float, replaced: Iterable[StoredState]) -> Path:
        """For a state that is about to be saved. Gives its file's path."""
        with self._lock:
            self.folder.mkdir(parents=True, exist_ok=True, mode=0o700)
            now, budget = time.time(), self._settings().limits.warm_cache_writes
            # A batch job's one-shots must leave the agents their share.
            if self._ledger.last_day(now) + state.size > budget / (1 if state.is_continued else 2):
                raise NoRoom("it has written a day's worth (`limits.warm_cache_writes`)")
            self.refresh()
            spare = set(replaced)
            items = [(i, size, 0 if i in spare else worth) for i, size, worth in self._ranked(now)]
            going = policy.evictions(
                items, self._excess(state.size), policy.worth(state, read_speed, now)
            )
            if going is None:
                raise NoRoom("there is no room for it, on the disk or within `limits.warm_cache`")
            self.remove(going)
            return self.folder / f"{secrets.token_hex(8)}.slot"

    def add(self, state: StoredState) -> None:
        with self._lock:
            self._states = self._states | {state.path.name: state}

    def adopt(self, old: Path, state: StoredState) -> None:
        with self._lock, suppress(OSError):
            state.size = old.stat().st_size
            old.replace(state.path)
            state.commit()
        self.refresh()

    def count_written(self, size: int) -> None:
        with self._lock:
            self._ledger.add(size, time.time())

    def commit(self, state: StoredState, replaced: Iterable[StoredState]) -> None:
        try:
            state.commit()
        except OSError:
            self.remove([state])
            raise
        self.remove(replaced if state.path.exists() else [state])  # It may have been cleared.
        self.tidy()

    def remove(self, items: Iterable[StoredState | _Stray]) -> None:
        with self._lock:
            going = list(items)
            for item in going:
                item.remove()
            paths = {item.path for item in going}
            self._states = {n: s for n, s in self._states.items() if s.path not in paths}
            self._strays = [stray for stray in self._strays if stray.path not in paths]

    def remove_model(self, model: str, old_key: str | None) -> None:
        self.refresh()
        self.remove(state for state in self.states() if state.model == model)
        self.remove(s for s in self._strays if old_key and s.path.name.startswith(f"{old_key}-"))

    def clear(self) -> int:
        """Gives the bytes freed. A running gateway sees the mark, and saves nothing older."""
        self.refresh()
        size = sum(item.size for item in self._items())
        if self.folder.exists():
            (self._state_dir / "warm-cleared").touch(mode=0o600)
        self.remove(self._items())
        for folder in (self.folder, self._state_dir / thread_tools.FOLDER):
            for leftover in folder.glob("*.json"):
                leftover.unlink(missing_ok=True)
        return size

    def cleared_at(self) -> float:
        with suppress(OSError):
            return (self._state_dir / "warm-cleared").stat().st_mtime
        return 0

    def describe(self) -> Json:
        self.refresh()
        rows = [self._row(item) for item in sorted(self._items(), key=lambda item: -item.used)]
        return {
            "entries": rows,
            "bytes": sum(row["bytes"] for row in rows),
            "limit": self._limit(),
            "written_today": self._ledger.last_day(time.time()),
        }

    def _read(self, path: Path) -> StoredState | None:
        return StoredState.read(path.with_suffix(".json")) if path.parent == self.folder else None

    def _items(self) -> list[StoredState | _Stray]:
        return [*self._states.values(), *self._strays]

    def _ranked(self, now: float) -> list[tuple[StoredState | _Stray, int, float]]:
        return [(item, item.size, self._worth(item, now)) for item in self._items()]

    def _worth(self, item: StoredState | _Stray, now: float) -> float:
        if isinstance(item, _Stray):
            return 0
        is_current = self._keys.get(item.model, (item.key,))[0] == item.key
        is_usable = is_current and item.model in self._settings().models
        return policy.worth(item, item.read_speed, now) if is_usable else -1

    def _disk(self) -> tuple[int, int]:
        """The bytes that are free, and those that must stay so."""
        usage = shutil.disk_usage(
            next(p for p in (self.folder, *self.folder.parents) if p.exists())
        )
        return usage.free, min(_MOST_RESERVED, usage.total // 20)

    def _limit(self) -> int:
        if (limit := self._settings().limits.warm_cache) != "auto":
            return limit
        used = sum(item.size for item in self._items())
        return min((self._disk()[0] + used) // 4, _MOST_AUTOMATIC)

    def _excess(self, more: int) -> int:
        used, (free, reserved) = sum(item.size for item in self._items()), self._disk()
        return max(used + more - self._limit(), reserved + more - free)

    def _row(self, item: StoredState | _Stray) -> Json:
        row = {"id": item.path.stem[:16], "bytes": item.size, "used": item.used}
        if isinstance(item, StoredState):
            kind = "conversation" if item.is_continued else "one turn"
            kind = "beginning" if item.is_beginning else kind
            return row | {"model": item.model, "kind": kind, "tokens": item.tokens}
        old = version_1.OldFile.at(item.path)
        kind = "conversation" if old else "unusable"
        return row | {"model": None, "kind": kind, "tokens": old and old.tokens}
