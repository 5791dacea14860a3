"""Works around the engine looking in its RAM cache only if the slot holds mostly something else.

A paused reply that starts like the urgent one would be read again.
"""

from llama_gateway.dialects.base import Form
from llama_gateway.engine.client import EngineClient
from llama_gateway.launch.plan import Plan


async def clear_the_way(client: EngineClient, plan: Plan) -> None:
    if plan.model.slots == 1:
        unrelated = {"prompt": "~ ~ ~", "n_predict": 1, "cache_prompt": False}
        await client.complete(Form.NATIVE, unrelated)
