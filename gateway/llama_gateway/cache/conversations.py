"""Tells each request's conversation, and why it did or did not find its state in the cache."""

import secrets
from contextlib import suppress
from dataclasses import dataclass

from llama_gateway.cache import policy
from llama_gateway.cache.sketches import Difference, Sketch, difference, kinship, sketch_of
from llama_gateway.catalog.template import TemplateTraits
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.telemetry.journal import Journal
from llama_gateway.telemetry.records import CacheReason, RequestRecord

MOST_KNOWN = 200
_MOST_TEXT = 4 * 1024**2
# The end of a prompt is the template's own, and is always read again.
_TEMPLATE_TOKENS = 32


@dataclass(frozen=True)
class Run:
    """One launch of an engine."""

    name: str
    state_key: str
    traits: TemplateTraits
    keeps_files: bool


class Conversations:
    def __init__(self, journal: Journal) -> None:
        self._journal = journal
        self._known: dict[str, Sketch] = {}
        """Oldest first."""
        self._texts: dict[str, bytes] = {}
        """The newest prompts, in memory only, for placing a change exactly."""

    def recall(self, stored: list[bytes]) -> None:
        earlier = {}
        for facts in stored:
            with suppress(ValueError):
                sketch = Sketch.model_validate_json(facts)
                earlier[sketch.key] = sketch
        self._known = earlier | self._known

    def judge(self, record: RequestRecord, shaped: Shaped, session: str, run: Run) -> None:
        new, tokens = sketch_of(shaped, run.traits), record.tokens
        new.key, new.model, new.session = secrets.token_hex(6), record.model, session
        new.tokens, new.run, new.state_key = tokens["prompt"], run.name, run.state_key
        old = self._predecessor(new)
        new.conversation = record.conversation = old.conversation if old else new.key
        if not old:
            reused = f", with {tokens['cached']:,} tokens known already" if tokens["cached"] else ""
            record.cache_reason, record.cache_detail = (
                CacheReason.NEW,
                f"a new conversation{reused}",
            )
        else:
            found = difference(new, old, (shaped.prompt, self._texts.get(old.key)))
            if not found:  # Otherwise it may be a side request, and the old branch may go on.
                self._forget(old.key)
            again = min(old.tokens, new.tokens) - tokens["cached"]
            record.reread = again if again > _TEMPLATE_TOKENS else 0
            found = found or _miss(record, shaped, old, run)
            record.cache_reason, record.cache_detail = found.reason, _with_cost(record, found)
        self._remember(new, shaped.prompt)

    def settle(self, run: str) -> None:
        """That engine has stopped in good order, so what is missing afterwards was not lost."""
        for sketch in self._known.values():
            if sketch.run == run:
                sketch.run = ""
                self._journal.keep_sketch(sketch.key, sketch.model_dump_json().encode())

    def _predecessor(self, new: Sketch) -> Sketch | None:
        best, closest = None, (0, 1)
        for old in self._known.values():
            if old.model == new.model and (closeness := kinship(new, old)) >= closest:
                best, closest = old, closeness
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


def _miss(record: RequestRecord, shaped: Shaped, old: Sketch, run: Run) -> Difference:
    if not record.reread:
        return Difference(CacheReason.HIT, f"went on from {record.tokens['cached']:,} tokens")
    if shaped.options.get("cache_prompt") is False or "lora" in shaped.options:
        return Difference(CacheReason.OPTIONS, "`cache_prompt` or `lora` ruled the cache out")
    if old.state_key != run.state_key:
        return Difference(CacheReason.LOST, "the build, the weights or a cache setting changed")
    if record.state_found >= old.tokens - _TEMPLATE_TOKENS:
        detail = "the template renders earlier turns anew, as when it drops their thinking"
        return Difference(CacheReason.HISTORY, detail)
    if old.run and old.run != run.name:
        return Difference(CacheReason.LOST, "its state went with a crash")
    if old.tokens < policy.FEWEST_TOKENS:
        return Difference(CacheReason.EVICTED, "it was too short to keep")
    if not run.keeps_files:
        return Difference(CacheReason.EVICTED, "its state left RAM, and this model keeps no files")
    return Difference(CacheReason.EVICTED, "its state was given up for room")


def _with_cost(record: RequestRecord, found: Difference) -> str:
    if not record.reread:
        return found.detail
    seconds = record.reread / speed if (speed := record.read_per_second) else 0
    cost = f"{seconds:.0f}" if seconds >= 10 else f"{seconds:.1f}"
    return f"read {record.reread:,} tokens again ({cost} s); {found.detail}"
