"""Which dialect a request is in, where no route says so."""

from llama_gateway.dialects import anthropic, openai, responses
from llama_gateway.dialects.base import Dialect
from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.call import Call

_ANTHROPIC_FIELDS = {"system", "stop_sequences", "output_config"}
_ANTHROPIC_BLOCKS = ("tool_use", "tool_result", "thinking", "image", "document")


def dialect_of(call: Call) -> Dialect:
    """Returns the dialect that a request's fields and headers point to."""
    request = call.body.look()
    if "messages" in request:
        is_anthropic = b"anthropic-version" in call.headers or _looks_anthropic(request)
        return anthropic.MESSAGES if is_anthropic else openai.CHAT
    if "input" in request or "instructions" in request:
        return responses.RESPONSES
    if "input_prefix" in request:
        return openai.INFILL
    return openai.COMPLETIONS if "prompt" in request else openai.CHAT


def _looks_anthropic(request: Json) -> bool:
    blocks = [block for m in _objects(request["messages"]) for block in _objects(m.get("content"))]
    return bool(
        _ANTHROPIC_FIELDS & request.keys()
        or any("input_schema" in tool for tool in _objects(request.get("tools")))
        or any(block.get("type") in _ANTHROPIC_BLOCKS for block in blocks)
    )


def _objects(value: object) -> list[Json]:
    return [item for item in value if isinstance(item, dict)] if isinstance(value, list) else []
