"""Works around b9222 aborting when a recurrent model embeds what a slot holds already.

It is the fault of `exact_match`, where `cache_prompt` has no effect. Only last-token pooling uses
the cache. So the slots are erased before each call, and no call holds one input twice.
"""

from llama_gateway.config.flags import value_of
from llama_gateway.engine.client import EngineClient
from llama_gateway.launch.plan import Plan

_POOLING_LAST = 3


def applies(plan: Plan) -> bool:
    """Tells whether this launch has the fault."""
    header = plan.profile.header
    if plan.model.kind != "embedding" or not header or not header.is_recurrent:
        return False
    if plan.binary.can.repeats_embeddings:
        return False
    pooling = value_of(plan.flags, "--pooling")
    return pooling == "last" if pooling else header.get("pooling_type") == _POOLING_LAST


def launch_flags(plan: Plan) -> list[str]:
    """Returns the flags that the workaround needs.

    Erasing is offered only with a folder for saved slots. Nothing is written to it.
    """
    return ["--slot-save-path", str(plan.binary.path.parent)] if applies(plan) else []


async def erase_slots(client: EngineClient, plan: Plan) -> None:
    for slot in range(plan.model.slots):
        await client.erase_slot(slot)
