"""Works around an abort in b9222: `failed to remove sequence 0 with p0=N, p1=-1`.

It strikes a recurrent model with MTP off when a prompt equals the cached tokens exactly. The cache
holds all but the last token generated, so that follows a run which ended at its first token, and
a pause after which the engine made exactly one more.
"""

from llama_gateway.config.flags import number_of
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.plan import Plan
from llama_gateway.state import fingerprint

_PROMPT_FIELDS = ("messages", "tools", "prompt", "input_prefix", "input_suffix", "input_extra")


def _applies(plan: Plan) -> bool:
    return bool(not plan.draft and plan.profile.header and plan.profile.header.is_recurrent)


def _key(request: Json) -> str:
    return fingerprint(*map(request.get, _PROMPT_FIELDS))


def tokens_to_discard(plan: Plan) -> int:
    """How far the engine must be seen to run past a pause."""
    return 2 if _applies(plan) else 0


def may_result(plan: Plan, generated: int, progress: Json | None) -> bool:
    """Whether ending the run now could leave exactly its prompt in the cache."""
    if not _applies(plan) or generated > 1:
        return False
    # The engine notices a closed connection within two batches.
    overrun = 2 * number_of(plan.flags, "--batch-size", 2048)
    return not progress or progress["total"] - progress["processed"] <= overrun


def avoid(instance: Instance, request: Json, adjustments: dict[str, str]) -> Json:
    if not instance.exact_matches or (key := _key(request)) not in instance.exact_matches:
        return request
    instance.exact_matches.remove(key)
    adjustments["cache-bypassed"] = "An exact match with the cache would abort this build."
    return request | {"cache_prompt": False}


def remember(instance: Instance, request: Json, generated: int, progress: Json | None) -> None:
    if may_result(instance.plan, generated, progress):
        instance.exact_matches.append(_key(request))
