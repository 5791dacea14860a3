"""Finds the tokens at which a state should end, by having the engine render variations."""

import re
from contextlib import suppress
from itertools import islice

import orjson

from llama_gateway.cache.prefixes import Prompt
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.fields import tool_call
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.client import EngineClient
from llama_gateway.shaping.shaped import Shaped

_FREE_TEXT = re.compile(rb'"(?:content|text|description|reasoning_content)":"((?:[^"\\]++|\\.)*+)')
_MEDIA = re.compile(rb'"type":"(?:image_url|input_audio|input_video)"')
# Where text is cut, its last tokens depend on what follows.
_UNSETTLED = 2
_LONGEST_ESCAPE = 6


async def tokens_before(
    client: EngineClient, shaped: Shaped, prompt: Prompt, offset: int
) -> tuple[list[int], int]:
    """The tokens that any prompt has which shares `offset` bytes, and how many this one has."""
    texts = list(_FREE_TEXT.finditer(prompt.data, 0, offset))
    if shaped.form is not Form.CHAT or not texts or _MEDIA.search(prompt.data, 0, offset):
        return [], 0
    parts = {"tools": shaped.shown_tools, "messages": shaped.request["messages"]}
    source, length = orjson.dumps(parts), len(texts[-1][1])
    if not (text := next(islice(_FREE_TEXT.finditer(source), len(texts) - 1, None), None)):
        return [], 0
    for cut in range(text.start(1) + length, text.start(1) + length - _LONGEST_ESCAPE, -1):
        with suppress(orjson.JSONDecodeError):  # The cut is inside a character or an escape.
            varied = orjson.loads(b"%b\\u0001%b" % (source[:cut], source[cut:]))
            other = shaped.request | {"messages": varied["messages"]}
            if varied["tools"]:
                options = other["chat_template_kwargs"] | {"tools": varied["tools"]}
                other["chat_template_kwargs"] = options
            whole = await client.tokenize(await client.render(shaped.request))
            shared = _common(whole, await client.tokenize(await client.render(other)))
            return shared[: -_UNSETTLED if length else None], len(whole)
    return [], 0


async def next_turns_start(client: EngineClient, shaped: Shaped, *, awaits_tool: bool) -> list[int]:
    """The tokens that the next request will begin with, whatever its client sends back."""
    if shaped.form is not Form.CHAT:
        text = orjson.loads(shaped.prompt)
        return (await client.tokenize(text))[:-_UNSETTLED] if isinstance(text, str) else []
    request = shaped.body
    messages = request["messages"][: -1 if shaped.prefill else None]  # It comes back completed.
    reply: Json = {"role": "assistant", "content": "reply"}
    follower: Json = {"role": "user", "content": "next"}
    if awaits_tool:
        reply["tool_calls"] = [tool_call("call00001", "tool", "{}")]
        follower = {"role": "tool", "tool_call_id": "call00001", "content": "next"}
    closed = await client.render(request | {"messages": messages, "add_generation_prompt": False})
    later = await client.render(request | {"messages": [*messages, reply, follower]})
    return _common(await client.tokenize(closed), await client.tokenize(later))


def _common(one: list[int], other: list[int]) -> list[int]:
    differences = (n for n, pair in enumerate(zip(one, other, strict=False)) if pair[0] != pair[1])
    return one[: next(differences, min(len(one), len(other)))]
