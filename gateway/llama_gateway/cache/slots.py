"""One engine's slots and RAM cache: who uses which slot, and what each is believed to hold.

The engine runs with no slot similarity. So a request that names its slot touches nothing else, and
one that does not has the engine park an idle slot's state and fetch the best match from RAM.
"""

import asyncio
import time
from collections import deque
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from dataclasses import replace

from llama_gateway.cache.prefixes import Point, Prompt
from llama_gateway.cache.states import Holdings, LiveState, State
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.quirks.stale_checkpoints import OVERWRITE
from llama_gateway.shaping.shaped import Shaped

# Sizes are estimates, and it is better to expect too little of the RAM cache.
_TRUSTED_SHARE = 0.9
_MOST_SEEN = 32


class Slots:
    def __init__(self, instance: Instance, on_prefetch: Callable[[int], None]) -> None:
        self.instance, self.client, self.plan = instance, instance.client, instance.plan
        count, header = self.plan.model.slots, self.plan.profile.header
        self.holdings = Holdings([None] * count, self.plan.cache_bytes * _TRUSTED_SHARE)
        self.seen: deque[State] = deque(maxlen=_MOST_SEEN)
        self.needs_checkpoints = bool(
            header and (header.is_recurrent or header.get("attention.sliding_window"))
        )
        self.unplaced = 0
        """Running requests whose slots are not known, such as those with several results."""
        self.on_prefetch = on_prefetch
        self._users = [0] * count
        self._freed = [0.0] * count
        self._turn = asyncio.Lock()
        self._waiting = 0

    @property
    def free(self) -> list[int]:
        return [slot for slot, users in enumerate(self._users) if not users]

    @property
    def is_wanted(self) -> bool:
        return bool(self._waiting)

    def quiet_for(self, now: float) -> float:
        """The seconds for which some slot has been free."""
        quiet = [now - self._freed[slot] for slot in self.free]
        return 0 if self.unplaced else max(quiet, default=0)

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        """States move one at a time, since the engine may choose any slot that is idle."""
        self._waiting += 1
        try:
            await self._turn.acquire()
        finally:
            self._waiting -= 1
        try:
            yield
        finally:
            self._turn.release()

    def take(self, slot: int) -> None:
        self._users[slot] += 1
        self.holdings.slots[slot] = None

    def release(self, slot: int | None, state: LiveState | None, now: float) -> None:
        if slot is not None:
            self._users[slot] -= 1
            self._freed[slot] = now
        if slot is None or self._users[slot]:  # The engine has given its slot to another.
            self.holdings.park(state)
        else:
            self.holdings.slots[slot] = state
        if state and state.points is not None:
            self.seen.append(replace(state, points=(), shaped=None))

    def prompt_of(self, shaped: Shaped) -> Prompt:
        return Prompt.of(shaped, self.plan.profile.traits)

    def state_of(
        self, prompt: Prompt, shaped: Shaped, tokens: tuple[int, int], points: list[Point]
    ) -> LiveState:
        """`tokens` are those of the prompt, and those with the reply."""
        plan, need = self.plan, self.plan.need
        size = need.sequence_bytes(tokens[1], shaped.turns) if need else 0
        if need and not plan.binary.can.files_keep_checkpoints:
            size += need.draft_in_checkpoints(tokens[1], shaped.turns)
        return LiveState(
            outline=prompt.outline(tokens[0]),
            points=tuple(points) if self.needs_checkpoints else None,
            tokens=tokens[1],
            size=size,
            used=time.time(),
            is_continued=shaped.turns > 1,
        )

    async def park_one(self) -> int:
        """Has the engine empty an idle slot of its own choice into RAM. Gives the slot."""
        await self.wipe_adapters()
        slot = int((await self._overwrite({}))["id_slot"])
        self.holdings.displace(slot)
        return slot

    async def wipe(self, slot: int) -> None:
        self.holdings.slots[slot] = None
        await self._overwrite({"id_slot": slot})

    async def wipe_adapters(self) -> None:
        """Some builds' RAM cache would hand such a state to a request without that adapter."""
        for slot, state in enumerate(self.holdings.slots):
            if state and state.has_adapter:
                await self.wipe(slot)

    async def find_chosen(self) -> int:
        """The slot that the engine chose for the request that has just begun."""
        slot = await self.client.newest_slot() if len(self._users) > 1 else 0
        self.holdings.displace(slot)
        return slot

    def relabel(self, slot: int, old: LiveState, **changes: object) -> LiveState:
        self.holdings.slots[slot] = state = replace(old, **changes)  # type: ignore[arg-type]
        return state

    async def _overwrite(self, placement: Json) -> Json:
        reply: Json = await self.client.complete(Form.NATIVE, OVERWRITE | placement)
        self.on_prefetch(reply.get("timings", {}).get("prompt_n", 0))
        return reply
