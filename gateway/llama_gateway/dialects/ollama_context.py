"""The `context` of Ollama's /api/generate: a list of numbers that stands for the turns so far.

Ollama's are token ids. Ours hold the turns' text, three bytes in each, so the gateway stores
nothing, and the list works after a restart and with any model.
"""

import orjson

from llama_gateway.dialects.fields import wrong
from llama_gateway.dialects.wire import Json

# The first number tells our lists, and their version, from Ollama's own. No token id is so large.
_VERSION_1 = 0x7A_00_01
_WIDTH = 3


def encode(turns: list[Json]) -> list[int]:
    """Returns the `context` that stands for these turns."""
    data = orjson.dumps([[turn["role"], turn["content"]] for turn in turns])
    data += b" " * (-len(data) % _WIDTH)
    numbers = (int.from_bytes(data[at : at + _WIDTH]) for at in range(0, len(data), _WIDTH))
    return [_VERSION_1, *numbers]


def decode(context: object) -> list[Json]:
    """Returns the turns that a `context` holds. Another server's holds none."""
    if not isinstance(context, list) or context[:1] != [_VERSION_1]:
        return []
    try:
        data = b"".join(int.to_bytes(number, _WIDTH) for number in context[1:])
        return [{"role": role, "content": content} for role, content in orjson.loads(data)]
    except (TypeError, ValueError, OverflowError):
        raise wrong("context", "the list that the last reply gave, unchanged") from None


def turns_of(request: Json) -> list[Json]:
    """Returns the earlier turns of a request to /api/generate, under its present system message."""
    turns = decode(request.get("context"))
    if system := request.get("system"):
        return [{"role": "system", "content": system}, *(t for t in turns if t["role"] != "system")]
    return turns
