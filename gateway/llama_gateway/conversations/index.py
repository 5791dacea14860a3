"""Finds each request's conversation, and says why it did or did not find its state in the cache."""

import operator
import secrets
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass

import orjson

from llama_gateway.catalog.template import TemplateTraits
from llama_gateway.conversations.edits import kept_by_next_edit
from llama_gateway.conversations.sketches import (
    Difference,
    Kinship,
    Sketch,
    difference,
    kinship,
    replaces_ending,
    sketch_of,
)
from llama_gateway.dialects.wire import Json
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.telemetry.journal import Journal
from llama_gateway.telemetry.records import CacheReason, RequestRecord

MOST_KNOWN = 200
_MOST_TEXT = 4 * 1024**2
# The end of a prompt is the template's own, and is always read again.
_TEMPLATE_TOKENS = 32
# The place of a change is estimated from its bytes, so it may lie this much earlier in tokens.
_ESTIMATE_SHARE = 0.8


@dataclass
class Launch:
    """One launch of an engine."""

    name: str
    state_key: str
    traits: TemplateTraits
    has_crashed: bool = False


@dataclass(frozen=True)
class CacheFacts:
    """What the cache knows that could explain a miss."""

    keeps_files: bool
    fewest_tokens_on_disk: int
    cleared_at: float | None
    longest_age: float
    was_evicted: Callable[[], bool]
    """Tells whether a state that would have served this request was given up for room."""


class Conversations:
    """The last request of each recent conversation, as checksums."""

    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[str, Sketch] = {}
        """Oldest first."""
        self._texts: dict[str, bytes] = {}
        """The newest prompts, in memory only, for placing a change exactly."""

    def recall(self, stored: list[bytes]) -> None:
        """Takes up the conversations that the journal has kept."""
        earlier = {}
        for facts in stored:
            with suppress(ValueError):
                sketch = Sketch.model_validate_json(facts)
                earlier[sketch.key] = sketch
        self._known = earlier | self._known

    def kept_by_next_edit(
        self, shaped: Shaped, model: str, session: str, traits: TemplateTraits
    ) -> list[Json] | None:
        """Returns the part of this request's messages that its client's next edit will leave."""
        new = sketch_of(shaped, traits, model, session)
        old = self._predecessor(new)
        return kept_by_next_edit(new, old, shaped.prompt, self._texts.get(old.key)) if old else None

    def judge(
        self, record: RequestRecord, shaped: Shaped, session: str, launch: Launch, facts: CacheFacts
    ) -> None:
        """Fills in a finished request's conversation and cache reason, and remembers it."""
        new, tokens = sketch_of(shaped, launch.traits, record.model, session), record.tokens
        new.key, new.tokens, new.time = secrets.token_hex(6), tokens["prompt"], time.time()
        new.run, new.state_key = launch.name, launch.state_key
        old = self._predecessor(new)
        new.conversation = record.conversation = old.conversation if old else new.key
        if not old:
            reused = f", with {tokens['cached']:,} tokens known already" if tokens["cached"] else ""
            record.cache_reason = CacheReason.NEW
            record.cache_detail = f"a new conversation{reused}"
        else:
            change = difference(new, old, (shaped.prompt, self._texts.get(old.key)))
            if not change:  # Otherwise it may be a side request, and the old branch may go on.
                self._forget(old.key)
            again = min(old.tokens, new.tokens) - tokens["cached"]
            record.reread = again if again > _TEMPLATE_TOKENS else 0
            cause = _cause(record, shaped, old, change, launch, facts)
            record.cache_reason, record.cache_detail = cause.reason, _with_cost(record, cause)
        self._remember(new, shaped.prompt)

    def settle(self, launch: str) -> None:
        """Notes that an engine stopped in good order, so no crash explains a later miss."""
        for sketch in self._known.values():
            if sketch.run == launch:
                sketch.run = ""
                self._journal.keep_sketch(sketch.key, sketch.model_dump_json().encode())

    def _predecessor(self, new: Sketch) -> Sketch | None:
        """Returns the earlier request that this one most likely follows."""
        best, closest = None, (Kinship.NONE, 1)
        candidates = [old for old in self._known.values() if old.model == new.model]
        for old in candidates:
            kind, shared = kinship(new, old)
            if kind is Kinship.SOME_MESSAGES_AND_HEAD and closest[0] > kind:
                # A client that moves a note along gives back an early request's messages whole.
                shared = sum(map(operator.eq, new.messages, old.messages))
                kind = closest[0] if shared > closest[1] + 1 else kind
            if (kind, shared) >= closest:
                best, closest = old, (kind, shared)
        if closest[0] is Kinship.ALL_MESSAGES:
            # A side request repeats a conversation under a head of its own, and so did its last.
            return next((old for old in reversed(candidates) if replaces_ending(new, old)), best)
        return best

    def _remember(self, sketch: Sketch, text: bytes) -> None:
        self._known[sketch.key], self._texts[sketch.key] = sketch, text
        self._journal.keep_sketch(sketch.key, sketch.model_dump_json().encode())
        if len(self._known) > MOST_KNOWN:
            # A batch job's one-shots must not push out the agents' conversations.
            older = list(self._known.values())[: MOST_KNOWN // 2]
            self._forget(min(older, key=lambda other: other.has_reply).key)
        while self._texts and sum(map(len, self._texts.values())) > _MOST_TEXT:
            del self._texts[next(iter(self._texts))]

    def _forget(self, key: str) -> None:
        del self._known[key]
        self._texts.pop(key, None)
        self._journal.keep_sketch(key, None)


def _cause(
    record: RequestRecord,
    shaped: Shaped,
    old: Sketch,
    change: Difference | None,
    launch: Launch,
    facts: CacheFacts,
) -> Difference:
    """Returns what a request's reading is put down to. A client answers only for its own change."""
    cached = record.tokens["cached"]
    if not record.reread:
        detail = f"went on from {cached:,} tokens" if cached else "too short for any to be reused"
        return change or Difference(CacheReason.HIT, detail)
    if shaped.options.get("cache_prompt") is False or "lora" in shaped.options:
        return Difference(CacheReason.OPTIONS, "`cache_prompt` or `lora` ruled the cache out")
    if not change:
        has_state = record.state_found >= old.tokens - _TEMPLATE_TOKENS
        is_rendered_anew = (
            b'"reasoning_content"' in shaped.prompt or b'"tool_calls"' in shaped.prompt
        )
        if has_state and is_rendered_anew:
            detail = "the template renders earlier turns anew, as when it drops their thinking"
            return Difference(CacheReason.HISTORY, detail)
        return _loss(old, launch, facts)
    unchanged = _ESTIMATE_SHARE * _tokens_before(change.message, shaped, record.tokens["prompt"])
    if unchanged - cached <= record.reread / 2:
        return change
    if record.state_found >= unchanged:
        return change._replace(detail=f"{change.detail}, and no checkpoint lay nearer to that")
    loss = _loss(old, launch, facts)
    return loss._replace(detail=f"{loss.detail} ({change.detail} too)")


def _loss(old: Sketch, launch: Launch, facts: CacheFacts) -> Difference:
    """Returns why the cache did not have a state that it once had, as far as that is known."""
    has_restarted = old.run != launch.name
    if old.state_key != launch.state_key:
        return Difference(CacheReason.LOST, "the build, the weights or a cache setting changed")
    if facts.was_evicted():
        return Difference(CacheReason.EVICTED, "its state was given up for room")
    if facts.cleared_at is not None and facts.cleared_at >= old.time:
        return Difference(CacheReason.EVICTED, "the cache was cleared")
    if old.time and time.time() - old.time > facts.longest_age:
        return Difference(CacheReason.EVICTED, "its state was older than `limits.warm_cache_age`")
    if has_restarted and old.run:
        return Difference(CacheReason.LOST, "its state went with a crash")
    if has_restarted and not facts.keeps_files:
        return Difference(CacheReason.LOST, "the engine stopped, and this model keeps no files")
    if has_restarted and old.tokens < facts.fewest_tokens_on_disk:
        return Difference(CacheReason.LOST, "the engine stopped, and it was too short to save")
    return Difference(CacheReason.UNEXPLAINED, "the gateway does not know why")


def _tokens_before(message: int, shaped: Shaped, total: int) -> float:
    """Estimates the tokens of the tools and of the messages before this one."""
    if not message:
        return 0
    tools = len(orjson.dumps(shaped.shown_tools))
    before = len(orjson.dumps(orjson.loads(shaped.prompt)[:message]))
    return total * (tools + before) / (tools + len(shaped.prompt))


def _with_cost(record: RequestRecord, found: Difference) -> str:
    if not record.reread:
        return found.detail
    seconds = record.reread / speed if (speed := record.read_per_second) else 0
    cost = f"{seconds:.0f}" if seconds >= 10 else f"{seconds:.1f}"
    return f"read {record.reread:,} tokens again ({cost} s); {found.detail}"
