"""The part of the thinking budget that only the engine's tokenizer can settle."""

import orjson

from llama_gateway.dialects.wire import Json
from llama_gateway.engine.instance import Instance
from llama_gateway.shaping.limits import BUDGET_FIELD, budget_within, set_budget
from llama_gateway.shaping.shaped import Shaped

_TEMPLATE_ALLOWANCE = 512


async def fit_budget(shaped: Shaped, instance: Instance) -> None:
    """Keep room for the answer where the context, and not the limit, would end the reply."""
    if not shaped.thinking or shaped.has_own_budget:
        return
    body, context = shaped.body, instance.context
    # No token is shorter than a byte, so most prompts need no counting.
    prompt = len(orjson.dumps([body["messages"], body.get("tools")])) + _TEMPLATE_ALLOWANCE
    if shaped.limit is None or prompt + shaped.limit > context:
        if prompt > context // 8:
            prompt = len(await instance.link.tokenize(await instance.link.render(body)))
            prompt += context // 8 if shaped.has_images else 0
        budget = budget_within(context - prompt)
        if budget < body.get(BUDGET_FIELD, context):
            set_budget(shaped, budget, "Thinking stops early enough for the answer to fit.")
    if BUDGET_FIELD in body and shaped.prefill and not shaped.prefill["content"]:
        body[BUDGET_FIELD] += await _count(shaped.prefill, instance)  # It does not use the limit.


async def budget_after_prefill(request: Json, instance: Instance) -> Json:
    """A prefilled thought counts against the budget, and one that is over it is never stopped."""
    last = request["messages"][-1]
    if last["role"] != "assistant" or request.get(BUDGET_FIELD, -1) < 0:
        return request
    if last["content"]:
        return {key: value for key, value in request.items() if key != BUDGET_FIELD}
    return request | {BUDGET_FIELD: max(request[BUDGET_FIELD], await _count(last, instance) + 1)}


async def _count(prefill: Json, instance: Instance) -> int:
    thought = prefill.get("reasoning_content", "")
    return len(await instance.link.tokenize(thought, as_prompt=False))
