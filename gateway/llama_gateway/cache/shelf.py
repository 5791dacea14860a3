"""Moves one engine's states into files and back."""

import asyncio
import logging
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path

import orjson

from llama_gateway.cache import policy, version_1
from llama_gateway.cache.files import StoredState, stamp_of
from llama_gateway.cache.keys import state_key
from llama_gateway.cache.prefixes import Prompt
from llama_gateway.cache.slots import Slots
from llama_gateway.cache.states import LiveState, State, matches
from llama_gateway.cache.store import NoRoom, Store
from llama_gateway.dialects.base import Form
from llama_gateway.engine.host import Host
from llama_gateway.engine.quirks import stale_checkpoints
from llama_gateway.errors import ApiError, EngineLost
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.tasks import Background, now

_REST_AFTER_FAILURE = 60
_TOKENS_ASTRAY = 16
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Owner:
    """What a shelf asks and tells its model's keeper."""

    name: str
    store: Store
    host: Host
    background: Background
    is_enabled: Callable[[], bool]
    on_written: Callable[[int], None]
    complain: Callable[[str], None]


class Shelf:
    def __init__(self, slots: Slots, owner: Owner, folder: Path) -> None:
        self.key = state_key(owner.name, slots.plan, folder)
        self.old_key = version_1.old_key(owner.name, slots.plan)
        self.speeds = policy.Speeds()
        self.keeps_checkpoints = slots.plan.binary.can.files_keep_checkpoints
        self._commits: set[asyncio.Task[None]] = set()
        self._slots, self._owner, self._store = slots, owner, owner.store
        self._can_save = "--slot-save-path" in slots.instance.process.argv
        self._resting_until = 0.0

    @property
    def is_open(self) -> bool:
        return self._can_save and self._owner.is_enabled()

    @property
    def takes_more(self) -> bool:
        return self.is_open and now() >= self._resting_until

    @property
    def files(self) -> list[StoredState]:
        return self._store.states(self.key) if self.is_open else []

    async def open(self) -> None:
        if not self.is_open:
            return
        await self._owner.host.offload(
            partial(self._store.launched, self._owner.name, self.key, self.old_key)
        )
        if newest := max(self.files, key=lambda file: file.used, default=None):
            self.speeds = replace(self.speeds, read=newest.read_speed)

    def measured(self, kind: str, amount: float, seconds: float) -> None:
        self.speeds = self.speeds.having_seen(kind, amount, seconds)

    def was_cleared_since(self, state: State) -> bool:
        return state.used <= self._store.cleared_at()

    async def discard(self, file: StoredState) -> None:
        await self._owner.host.offload(partial(self._store.remove, [file]))

    async def restore(self, file: StoredState, slot: int) -> bool:
        slots = self._slots
        if not (file.is_untouched() or await self._owner.host.offload(file.has_its_checksum)):
            await self.discard(file)
            return False
        if stale_checkpoints.applies(slots.plan):
            await slots.wipe(slot)
        slots.holdings.slots[slot], began = None, now()
        try:
            await slots.client.restore_slot(slot, file.path.name)
        except (ApiError, EngineLost) as error:
            await self.discard(file)  # It may be what killed the engine.
            if isinstance(error, EngineLost):
                raise
            return False
        self.measured("restore", file.size, now() - began)
        file.touch(time.time())
        log.info("%s: restored a conversation of %d tokens.", self._owner.name, file.tokens)
        return True

    async def reserve(self, state: LiveState, prompt: Prompt) -> Path | None:
        """Room for it, found before any work is done to save it."""
        if not self.keeps_checkpoints and (need := self._slots.plan.need):
            state = replace(state, size=need.sequence_bytes(state.tokens, turns=None))
        making = partial(self._store.make_room, state, self.speeds.read, self._outdated_by(prompt))
        try:
            return await self._owner.host.offload(making)
        except (NoRoom, OSError) as error:
            self._owner.complain(str(error))
            return None

    async def save(
        self, slot: int, state: LiveState, path: Path, prompt: Prompt | None = None
    ) -> None:
        """With the `prompt` of a conversation, the files of its earlier turns go."""
        host, began, size = self._owner.host, now(), 0
        try:
            saved = await self._slots.client.save_slot(slot, path.name)
            size = (stamp := stamp_of(path))[0]
            if size < saved["n_written"]:  # The engine does not check its last write.
                raise OSError("the disk is full")
        except BaseException as error:
            self._owner.background.spawn(partial(host.offload, partial(_drop, path)), "Tidying")
            if not isinstance(error, ApiError | OSError):
                raise
            self._can_save = getattr(error, "code", "") != "not_supported"
            self._resting_until = now() + _REST_AFTER_FAILURE
            self._owner.complain(str(error)[:200])
            return
        self.measured("save", size, now() - began)
        self._owner.on_written(size)
        file = self._as_file(state, path, is_beginning=not prompt)
        file.size, file.stamp = size, stamp
        outdated = self._outdated_by(prompt) if prompt else []
        is_right = abs(saved["n_saved"] - state.tokens) <= _TOKENS_ASTRAY + state.tokens // 50
        if is_right or (state.shaped and state.shaped.has_images):
            await host.offload(partial(self._store.add, file))
            log.info("%s: saved a conversation of %d tokens.", self._owner.name, state.tokens)
        task = self._owner.background.spawn(
            partial(self._commit, file, outdated), "Storing a state"
        )
        self._commits.add(task)
        task.add_done_callback(self._commits.discard)

    async def committed(self) -> None:
        if self._commits:
            await asyncio.wait(self._commits)

    async def adopt_old_file(self, shaped: Shaped) -> None:
        """Only a request that continues it can tell what such a file holds."""
        old_files = self._store.old_files(self.old_key) if self.is_open else []
        messages = shaped.body["messages"] if old_files and shaped.form is Form.CHAT else []
        for old in (old for old in old_files if messages and old.begins(messages)):
            earlier = replace(shaped, prompt=orjson.dumps(messages[: old.messages]))
            prompt = self._slots.prompt_of(earlier)
            points = [prompt.point(len(prompt.data), old.tokens)]
            state = self._slots.state_of(prompt, shaped, (old.tokens, old.tokens), points)
            file = self._as_file(state, self._store.folder / old.path.name, is_beginning=False)
            file.checksum = old.checksum
            await self._owner.host.offload(partial(self._store.adopt, old.path, file))

    def _outdated_by(self, prompt: Prompt) -> list[StoredState]:
        return [
            m.state for m in matches(prompt, self.files) if m.is_whole and not m.state.is_beginning
        ]

    def _as_file(self, state: LiveState, path: Path, *, is_beginning: bool) -> StoredState:
        points = state.points
        return StoredState(
            outline=state.outline,
            points=points if self.keeps_checkpoints or not points else points[-1:],
            tokens=state.tokens,
            size=state.size,
            used=state.used,
            is_continued=state.is_continued,
            path=path,
            model=self._owner.name,
            key=self.key,
            is_beginning=is_beginning,
            read_speed=self.speeds.read,
        )

    async def _commit(self, file: StoredState, outdated: list[StoredState]) -> None:
        def work() -> None:
            self._store.count_written(file.size)
            if self._owner.is_enabled() and file in self._store.states():
                self._store.commit(file, outdated)
            if not (self._owner.is_enabled() and file in self._store.states()):
                self._store.remove([file])

        try:
            await self._owner.host.offload(work)
        except OSError as error:
            self._owner.complain(str(error))


def _drop(path: Path) -> None:
    path.unlink(missing_ok=True)
