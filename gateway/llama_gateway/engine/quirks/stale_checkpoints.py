"""Works around b9222 keeping a slot's checkpoints when a file is restored into it.

A prompt that parts from the restored tokens then rolls back to the previous occupant's checkpoint,
and is answered from that state. Erasing the slot does not help, but an uncached request does.
"""

from llama_gateway.dialects.base import Form
from llama_gateway.engine.client import EngineClient


async def clear_checkpoints(client: EngineClient, slot: int) -> None:
    request = {"prompt": "~", "n_predict": 2, "cache_prompt": False, "id_slot": slot}
    await client.complete(Form.NATIVE, request)
