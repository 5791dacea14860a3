"""Works around b9222 mishandling a prompt that equals a recurrent model's cached tokens exactly.

With MTP off it aborts: `failed to remove sequence 0 with p0=N, p1=-1`. With MTP on it rolls back
to a stale snapshot, and answers from the state of an earlier conversation.

The cache holds all but the last token generated. So a match follows a run that ended at its first
token, or a cut after which the engine made exactly one more.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

from llama_gateway.config.flags import number_of
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.plan import Plan
from llama_gateway.errors import EngineRefusal
from llama_gateway.state import fingerprint

_MOST_MARKS = 1024
_PROMPT_FIELDS = ("messages", "tools", "prompt", "input_prefix", "input_suffix", "input_extra")


def _applies(plan: Plan) -> bool:
    return bool(plan.profile.header and plan.profile.header.is_recurrent)


def _key(request: Json) -> str:
    return fingerprint(*map(request.get, _PROMPT_FIELDS))


def tokens_to_discard(plan: Plan) -> int:
    """How far the engine must be seen to run past a pause."""
    return 2 if _applies(plan) else 0


def may_result(plan: Plan, generated: int, progress: Json | None) -> bool:
    """Whether ending a run now could leave exactly its prompt in the cache."""
    if not _applies(plan) or generated > 1:
        return False
    # The engine notices a closed connection within two batches.
    overrun = 2 * number_of(plan.flags, "--batch-size", 2048)
    return not progress or progress["total"] - progress["processed"] <= overrun


@contextmanager
def remembering(
    instance: Instance, request: Json, outcome: Callable[[], tuple[int, Json | None]]
) -> Iterator[None]:
    """Around a run. `outcome` gives the tokens that it generated, and its prefill's progress."""
    touched_cache = True
    try:
        yield
    except EngineRefusal as refusal:
        touched_cache = refusal.status != 400
        raise
    finally:
        if touched_cache:
            _remember(instance, request, *outcome())


def _remember(instance: Instance, request: Json, generated: int, progress: Json | None) -> None:
    if may_result(instance.plan, generated, progress):
        _mark(instance, _key(request))
    elif request.get("cache_prompt") is False and instance.plan.model.slots == 1:
        # It has written over the match. With several slots there may be another copy.
        instance.exact_matches.pop(_key(request), None)


def avoid(instance: Instance, request: Json, adjustments: dict[str, str]) -> Json:
    """For when a match could not be undone: the engine would abort, or shows no progress."""
    ends_at_once = request.get("max_tokens", 2) < 2 and _applies(instance.plan)
    if not instance.exact_matches and not ends_at_once:
        return request
    is_marked = (key := _key(request)) in instance.exact_matches
    if ends_at_once:  # Now, since its twin could be sent before its end is seen here.
        _mark(instance, key)
    return bypass_cache(request, adjustments) if is_marked else request


def _mark(instance: Instance, key: str) -> None:
    marks = instance.exact_matches
    marks[key] = marks.pop(key, None)
    if len(marks) > _MOST_MARKS:
        del marks[next(iter(marks))]


def has_struck(instance: Instance, first_chunks: list[Json], *, has_prefill: bool) -> bool:
    """One token left to read shows a match, unless this carries on the reply just before it."""
    left_behind, instance.last_reply_length = instance.last_reply_length, 0
    progress = first_chunks[0].get("prompt_progress") if first_chunks else None
    if not progress or not _applies(instance.plan):
        return False
    carries_on = has_prefill and progress["cache"] == left_behind
    return bool(0 < progress["cache"] == progress["total"] - 1 and not carries_on)


def bypass_cache(request: Json, adjustments: dict[str, str]) -> Json:
    adjustments["cache-bypassed"] = "This build mishandles an exact match with its cache."
    return request | {"cache_prompt": False}
