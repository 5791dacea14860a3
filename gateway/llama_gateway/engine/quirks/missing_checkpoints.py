"""Works around b9222 leaving a recurrent model's checkpoints out of a slot file.

A restored state then serves only a prompt that goes on from its very last token. Clients rarely
send a reply back as it was generated, so the state is trimmed before it is saved: the engine reads
just the tokens that the next request is sure to begin with, which winds the slot back to there.

The probe restores a file, and sees whether a prompt that parts near its end reuses anything.
"""

import os

from llama_gateway.dialects.fields import tool_call
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.client import EngineClient
from llama_gateway.launch.plan import Plan

# Where text is cut, its last tokens depend on what follows.
UNSETTLED_TOKENS = 2


def applies(plan: Plan) -> bool:
    return plan.needs_checkpoints and not plan.binary.can.files_keep_checkpoints


async def next_turns_start(client: EngineClient, request: Json, *, awaits_tool: bool) -> list[int]:
    """Returns the tokens that the request after this one will begin with."""
    if "messages" not in request:
        text = request.get("prompt")
        return (await client.tokenize(text))[:-UNSETTLED_TOKENS] if isinstance(text, str) else []
    messages = request["messages"]
    if messages[-1]["role"] == "assistant":  # A prefill comes back completed.
        messages = messages[:-1]
    reply: Json = {"role": "assistant", "content": "reply"}
    follower: Json = {"role": "user", "content": "next"}
    if awaits_tool:
        reply["tool_calls"] = [tool_call("call00001", "tool", "{}")]
        follower = {"role": "tool", "tool_call_id": "call00001", "content": "next"}
    closed = await client.render(request | {"messages": messages, "add_generation_prompt": False})
    later = await client.render(request | {"messages": [*messages, reply, follower]})
    return await common_tokens(client, closed, later)


async def common_tokens(client: EngineClient, one: str, other: str) -> list[int]:
    """Returns the tokens that two prompts both begin with."""
    both = [await client.tokenize(one), await client.tokenize(other)]
    return list(os.path.commonprefix(both))  # noqa: RUF071 - these are lists, not paths
