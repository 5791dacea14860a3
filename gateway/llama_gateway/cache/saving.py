"""Gets a conversation's state into a slot and into a shape that a file can hold, and saves it."""

import time
from collections.abc import Callable

from llama_gateway.cache import policy
from llama_gateway.cache.boundaries import next_turns_start
from llama_gateway.cache.prefixes import Prompt
from llama_gateway.cache.shelf import Shelf
from llama_gateway.cache.slots import Slots
from llama_gateway.cache.states import LiveState, matches
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.quirks import exact_match
from llama_gateway.errors import ApiError, EngineLost
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.tasks import surviving

# It may read a micro-batch again, and never a conversation that has gone.
_MOST_READ_AGAIN = 2200
_NOTHING_STRICT = dict.fromkeys(
    ("grammar", "json_schema", "response_format", "logprobs", "top_logprobs", "n_probs")
)


class Saving:
    """Its caller has the slots' turn."""

    def __init__(self, slots: Slots, shelf: Shelf) -> None:
        self._slots, self._shelf = slots, shelf
        self._must_trim = slots.needs_checkpoints and not shelf.keeps_checkpoints

    def unsaved(self, state: LiveState) -> int:
        """Its tokens that a file could hold, and that none does."""
        shelf, shaped = self._shelf, state.shaped
        if not shaped or not shelf.takes_more or shelf.was_cleared_since(state):
            return 0
        if self._must_trim and (shaped.has_images or shaped.form is Form.INFILL):
            return 0
        missing = policy.unsaved_tokens(state, self._slots.prompt_of(shaped), shelf.files)
        return missing - (state.tokens - state.outline.end.tokens if self._must_trim else 0)

    def candidates(self, is_wanted: Callable[[LiveState, int], bool]) -> list[LiveState]:
        """The most valuable first."""
        unsaved = {state: self.unsaved(state) for state in self._slots.holdings.states}
        wanted = [state for state, tokens in unsaved.items() if is_wanted(state, tokens)]
        return sorted(wanted, key=lambda state: -policy.value(state, unsaved[state], time.time()))

    async def save(self, state: LiveState, *, in_haste: bool = False) -> None:
        """`in_haste`, it may leave out the last micro-batch rather than read that again."""
        with surviving("Saving the warm cache", but=EngineLost):
            await self._save(state, in_haste=in_haste)

    async def _save(self, state: LiveState, *, in_haste: bool) -> None:
        slots, holdings, shaped = self._slots, self._slots.holdings, state.shaped
        if not shaped or state not in holdings.states:
            return
        prompt = slots.prompt_of(shaped)
        state.shaped = shaped if in_haste and self._must_trim else None  # One try is enough.
        if not (path := await self._shelf.reserve(state, prompt)):
            return
        try:
            if self._must_trim:
                placed = await self._trim(state, shaped, prompt, in_haste=in_haste)
            elif state in holdings.slots:
                placed = holdings.slots.index(state), state
            else:
                placed = await self._fetch(state, shaped)
        except ApiError:  # Such as a template that refuses the made-up next turn.
            return
        if placed:
            await self._shelf.save(*placed, path, prompt)

    async def _fetch(self, state: LiveState, shaped: Shaped) -> tuple[int, LiveState] | None:
        """Only its own prompt brings it back from the RAM cache, and that cuts off its reply."""
        request = shaped.with_options({"max_tokens": 1, **_NOTHING_STRICT}).request
        if (slot := await self._read(state, shaped.form, request, None)) is None:
            return None
        return slot, self._slots.relabel(slot, state, tokens=state.outline.end.tokens)

    async def _trim(
        self, state: LiveState, shaped: Shaped, prompt: Prompt, *, in_haste: bool
    ) -> tuple[int, LiveState] | None:
        """A file without checkpoints serves only a prompt that goes on from its very end."""
        slots, holdings = self._slots, self._slots.holdings
        tokens = await next_turns_start(slots.client, shaped, awaits_tool=state.awaits_tool)
        if in_haste:
            ends = [p.tokens + 2 for p in state.points or () if p.tokens + 2 <= len(tokens)]
            tokens = tokens[: max(ends, default=0)]
        request = {"prompt": tokens, "max_tokens": 1}
        if len(tokens) < policy.FEWEST_TOKENS // 2 or not self._gains(prompt, len(tokens)):
            return None
        if slots.instance.exact_matches.must_bypass(request):
            return None
        # Where the engine can park the whole state first, the last reply is not lost.
        is_alone = len(slots.free) == 1 and holdings.can_park(state)
        named = holdings.slots.index(state) if state in holdings.slots and not is_alone else None
        if (slot := await self._read(state, Form.NATIVE, request, named)) is None:
            return None
        points = (prompt.point(len(prompt.data), len(tokens)),)
        return slot, slots.relabel(slot, state, tokens=len(tokens), points=points, shaped=None)

    def _gains(self, prompt: Prompt, tokens: int) -> bool:
        return all(found.resume.tokens < tokens for found in matches(prompt, self._shelf.files))

    async def _read(
        self, state: LiveState, form: Form, request: Json, slot: int | None
    ) -> int | None:
        """Gives the slot that then holds this prompt, or None if the state was not there."""
        slots, holdings, progress = self._slots, self._slots.holdings, None
        if slot is not None:
            holdings.slots[slot], request = None, request | {"id_slot": slot}
        elif state not in holdings.slots:
            await slots.park_one()  # The engine may prefer what a slot holds to a better match.
            holdings.forget(state)
        await slots.wipe_adapters()
        try:
            async with slots.client.stream(form, request) as stream:
                while chunks := await stream.read():
                    progress = next(
                        (c["prompt_progress"] for c in chunks[::-1] if "prompt_progress" in c),
                        progress,
                    )
                    slot = await slots.find_chosen() if slot is None else slot
                    if progress and progress["total"] - progress["cache"] > _MOST_READ_AGAIN:
                        return None
        finally:
            slots.on_prefetch(progress["processed"] - progress["cache"] if progress else 0)
        if slot is None or not progress:
            return None
        if slots.instance.exact_matches.applies and exact_match.shows_in(progress):
            await slots.wipe(slot)
            return None
        return slot if slot in slots.free else None
