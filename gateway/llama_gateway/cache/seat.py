"""One request's slot: prepared with the best state that there is, and noted afterwards."""

import time
from contextlib import AsyncExitStack, suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llama_gateway.cache import policy
from llama_gateway.cache.boundaries import tokens_before
from llama_gateway.cache.files import StoredState
from llama_gateway.cache.prefixes import Point, Prompt
from llama_gateway.cache.saving import Saving
from llama_gateway.cache.shelf import Shelf
from llama_gateway.cache.slots import Slots
from llama_gateway.cache.states import LiveState, Match, State, match, matches
from llama_gateway.config.flags import number_of
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.wire import Json
from llama_gateway.errors import ApiError, EngineLost
from llama_gateway.launch.memory import DEFAULT_UBATCH
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.tasks import now, surviving

# The engine leaves checkpoints so many tokens before a prompt's end, and a micro-batch before that.
_LEAD = 4
_MOST_POINTS = 24
_BATCH_JOB = 6


@dataclass(frozen=True)
class Fork:
    """A beginning that other prompts share. It is read first, and saved."""

    tokens: list[int]
    prompt_tokens: int
    state: LiveState
    path: Path


@dataclass(frozen=True)
class Outcome:
    progress: Json | None
    """Of the prefill, as the engine last told it."""
    generated: int
    awaits_tool: bool = False
    is_paused: bool = False


class Seat:
    """From `take` until `begun`, no other state moves."""

    def __init__(self, slots: Slots, shelf: Shelf, shaped: Shaped, *, is_urgent: bool) -> None:
        self.fork: Fork | None = None
        self._slots, self._shelf, self._shaped = slots, shelf, shaped
        self._is_urgent, self._prompt = is_urgent, slots.prompt_of(shaped)
        self._turn = AsyncExitStack()
        self._slot: int | None = None
        self._is_unplaced = self._is_engines_choice = self._expects_parked = self._was_missing = (
            False
        )
        self._resume: Match[State] | None = None
        self._file: StoredState | None = None
        self._unread: LiveState | None = None
        self._has_adapter = "lora" in shaped.options

    @property
    def placement(self) -> Json:
        return {} if self._slot is None else {"id_slot": self._slot}

    @property
    def found_tokens(self) -> int:
        is_own = self._resume and self._resume.is_whole and not self._was_missing
        return self._resume.resume.tokens if self._resume and is_own else 0

    async def take(self, *, is_streamed: bool) -> None:
        slots, options = self._slots, self._shaped.options
        await self._turn.enter_async_context(slots.turn())
        # Only a stream tells when it has begun, and so which slot the engine chose.
        may_leave_choice = is_streamed or len(slots.holdings.slots) == 1
        is_crowded = bool(slots.unplaced or not slots.free)
        if self._shaped.results > 1 or "id_slot" in options or (is_crowded and not is_streamed):
            await self._go_unplaced()
        elif is_crowded:
            self._is_engines_choice = True
        else:
            await self._prepare(may_leave_choice=may_leave_choice and not self._has_adapter)
            if self.fork and not is_streamed:
                self.fork = None

    async def begun(self) -> None:
        """The engine is at work on it."""
        if self._is_engines_choice:
            self._is_engines_choice, self._slot = False, await self._slots.find_chosen()
            self._slots.take(self._slot)
        self._unread = None
        await self._turn.aclose()

    async def better_file(self, progress: Json | None) -> StoredState | None:
        """After the first progress: the RAM cache's choice and its evictions cannot be steered."""
        file, self._file = self._file, None
        expected, self._expects_parked = self._expects_parked, False
        if not progress or not self._resume or progress["cache"] >= self._resume.resume.tokens / 2:
            return None
        if file and self._resume.is_whole and progress["cache"] < policy.FEWEST_TOKENS:
            await self._shelf.discard(file)  # Such as one from a template that holds the date.
        if not expected:
            return None
        self._was_missing = True
        # The engine reads on for a batch after it is told to stop.
        batch = number_of(self._slots.plan.flags, "--batch-size", 2048)
        stored = matches(self._prompt, self._shelf.files)
        found = policy.best_file(stored, progress["cache"] + batch, self._shelf.speeds)
        return found.state if found else None

    async def restore(self, file: StoredState) -> None:
        assert self._slot is not None
        await self._turn.enter_async_context(self._slots.turn())
        self._resume = None
        if await self._shelf.restore(file, self._slot):
            self._resume, self._file, self._was_missing = match(self._prompt, file), file, False

    async def save_fork(self, *, is_sound: bool) -> None:
        """The slot has just read the fork's tokens."""
        assert self.fork and self._slot is not None
        await self._turn.enter_async_context(self._slots.turn())
        self._unread, self._file, self._resume = None, None, None
        if is_sound:
            self._unread = self.fork.state
            self._resume = match(self._prompt, self.fork.state)
            with surviving("Saving the warm cache", but=EngineLost):
                await self._shelf.save(self._slot, self.fork.state, self.fork.path)
        else:
            await self._slots.wipe(self._slot)

    async def leave(self, outcome: Outcome) -> None:
        slots = self._slots
        state = self._state(outcome, outcome.progress) if outcome.progress else self._unread
        if self._is_engines_choice:  # It may or may not have come as far as a slot.
            for slot in slots.free:
                slots.holdings.displace(slot)
        slots.unplaced -= self._is_unplaced
        slots.release(self._slot, None if self._is_unplaced else state, now())
        await self._turn.aclose()

    async def _go_unplaced(self) -> None:
        slots = self._slots
        await slots.wipe_adapters()
        for slot in slots.free:
            if state := slots.holdings.slots[slot]:
                await self._insure(state)
        if "id_slot" in self._shaped.options and slots.free:
            await slots.park_one()
        for slot in slots.free:
            slots.holdings.displace(slot)
        slots.unplaced += 1
        self._is_unplaced = True

    async def _prepare(self, *, may_leave_choice: bool) -> None:
        slots, shelf, holdings = self._slots, self._shelf, self._slots.holdings
        await shelf.adopt_old_file(self._shaped)
        start = self._choose(may_leave_choice)
        if start.displaced:
            for state in filter(None, [holdings.slots[slot] for slot in slots.free]):
                await self._insure(state, is_displaced=state is start.displaced)
            start = self._choose(may_leave_choice)  # Saving may have moved a state.
        self._resume, slot, displaced = start.resume, start.slot, start.displaced
        must_park = bool(displaced and holdings.can_park(displaced))
        stays = not start.parked and not start.file and start.tokens >= policy.FEWEST_TOKENS
        may_copy = not start.has_rival or self._is_urgent or bool(displaced and displaced.is_paused)
        if start.parked:
            if (held := holdings.slots[slot]) and self._may_be_preferred(held):
                await slots.park_one()
            holdings.forget(start.parked)
            self._is_engines_choice = self._expects_parked = True
        elif must_park and not stays:
            slot = chosen if (chosen := await slots.park_one()) in slots.free else slot
            self._resume = None
        elif must_park and may_copy and may_leave_choice and len(slots.free) == 1:
            self._is_engines_choice = True  # That parks a copy, and goes on from the slot.
        elif must_park and displaced:
            await self._insure(displaced, is_parked=False)
        if self._is_engines_choice:
            await slots.wipe_adapters()
        else:
            self._unread, self._slot = holdings.slots[slot], slot
            slots.take(slot)
        if start.file:
            self._unread, is_restored = None, await shelf.restore(start.file, slot)
            self._resume, self._file = (start.resume, start.file) if is_restored else (None, None)
        if start.fork and not self._is_urgent and shelf.takes_more:
            with suppress(ApiError):  # The request itself will be refused, with the reason.
                self.fork = await self._find_fork(start.fork)

    def _choose(self, may_leave_choice: bool) -> policy.Start[StoredState]:
        slots, shelf, options = self._slots, self._shelf, self._shaped.options
        is_fresh = self._has_adapter or options.get("cache_prompt") is False
        prompt = Prompt(b"\0") if is_fresh else self._prompt
        holdings = slots.holdings if may_leave_choice else replace(slots.holdings, parked=[])
        return policy.choose_start(
            prompt, holdings, slots.free, shelf.files, shelf.speeds, slots.seen
        )

    def _may_be_preferred(self, held: LiveState) -> bool:
        """The engine keeps what the slot holds, unless a match would keep a larger share."""
        return match(self._prompt, held).shared_tokens > held.tokens / 4

    async def _insure(
        self, state: LiveState, *, is_displaced: bool = True, is_parked: bool = True
    ) -> None:
        """Once parked, it can be saved only when the engine is idle, and that may be long."""
        slots = self._slots
        if self._is_urgent or state.is_paused or not state.shaped:
            return
        saving = Saving(slots, self._shelf)
        if not (is_parked and slots.holdings.can_park(state)):
            if is_displaced and policy.is_worth_keeping(
                state, saving.unsaved(state), self._shelf.speeds
            ):
                await saving.save(state)
            return
        end = state.outline.end
        is_small = len(self._prompt.data) * end.tokens < policy.SMALL * end.offset
        latest = list(slots.seen)[-_BATCH_JOB:]
        is_batch_job = len(latest) == _BATCH_JOB and not any(s.is_continued for s in latest)
        if not is_small and not is_batch_job and policy.is_due(state, saving.unsaved(state)):
            # With several free slots it is trimmed in place, so what haste leaves out is lost.
            await saving.save(state, in_haste=len(slots.free) == 1)

    async def _find_fork(self, offset: int) -> Fork | None:
        slots, prompt = self._slots, self._prompt
        tokens, total = await tokens_before(slots.client, self._shaped, prompt, offset)
        if not policy.FEWEST_TOKENS // 2 <= len(tokens) < total < slots.client.context:
            return None
        # It is read by nobody else in this shape, so only an earlier try could match it exactly.
        if slots.instance.exact_matches.must_bypass({"prompt": tokens, "max_tokens": 1}):
            return None
        count = len(tokens)
        state = slots.state_of(prompt, self._shaped, (count, count), [prompt.point(offset, count)])
        state.outline, state.is_continued = prompt.outline(count, offset), True
        if need := slots.plan.need:
            state.size = need.sequence_bytes(count)
        path = await self._shelf.reserve(state, Prompt(b""))
        return Fork(tokens, total, state, path) if path else None

    def _state(self, outcome: Outcome, progress: Json) -> LiveState:
        slots, prompt, shaped = self._slots, self._prompt, self._shaped
        total, read = progress["total"], progress["processed"]
        is_read = read == total or outcome.generated > 0
        points = self._points(progress) if is_read else [prompt.point(len(prompt.data), read)]
        tokens = (total, total + outcome.generated if is_read else read)
        state = slots.state_of(prompt, shaped, tokens, points)
        if self._has_adapter:
            state.outline, state.has_adapter = Prompt(b"\1").outline(0), True
            state.tokens = 0
        elif is_read and self._shelf.is_open:
            state.shaped = shaped
        state.awaits_tool, state.is_paused = outcome.awaits_tool, outcome.is_paused
        if shaped.form is not Form.CHAT:  # It has no turns to count.
            state.is_continued = bool(self._resume and self._resume.is_whole)
        for found in matches(prompt, self._shelf.files) if self._is_stale() else ():
            if found.is_whole:
                found.state.touch(state.used)
        return state

    def _is_stale(self) -> bool:
        """Files that a conversation has outgrown are still its insurance, and must not age."""
        return bool(self._resume and int(self._resume.state.used // 60) != int(time.time() // 60))

    def _points(self, progress: Json) -> list[Point]:
        prompt, plan, total, cached = (
            self._prompt,
            self._slots.plan,
            progress["total"],
            progress["cache"],
        )
        size, points = len(prompt.data), []
        if (resume := self._resume) and resume.state.points:
            has_them = self._shelf.keeps_checkpoints or isinstance(resume.state, LiveState)
            kept = [p for p in resume.state.points if p.tokens <= cached and has_them]
            points += [point for point in kept if prompt.reaches(point, resume.shared)]
        early = total - _LEAD - number_of(plan.flags, "--ubatch-size", DEFAULT_UBATCH)
        if early > cached:
            points.append(Point(size * early // total, early))
        question = prompt.last_question if self._shelf.keeps_checkpoints else None
        if question and total * question // size > cached:
            points.append(prompt.point(question, total * question // size))
        points.append(prompt.point(size, max(total - _LEAD, 0)))
        return sorted(set(points), key=lambda point: point[:2])[-_MOST_POINTS:]
