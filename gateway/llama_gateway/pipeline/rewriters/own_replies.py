"""Gives the model its earlier turns back as it wrote them, where the client returned them unedited.

Many clients drop the thought, and so the model's plan. Others parse a call's arguments and write
them anew. Either way the engine would read the turn again.
"""

import json
import re
from collections.abc import Sequence

import orjson

from llama_gateway.catalog.template import TemplateTraits
from llama_gateway.conversations.memory import Reply, reply_key
from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.rewriters.working_prompt import WorkingPrompt

_MEMBER = re.compile(r'[\s,]*("(?:[^"\\]|\\.)*")\s*:\s*')
_DECODER = json.JSONDecoder()


def restore_replies(
    working: WorkingPrompt, marks: Sequence[int], traits: TemplateTraits
) -> dict[str, Reply]:
    """Puts the remembered turns into the prompt. Returns those that are still needed."""
    needed = {}
    for key, reply in working.memory.replies.items():
        index = int(key.partition(":")[0])
        if index > working.shared:
            continue
        if index >= len(marks):  # A retry, whose client may still come back with this reply.
            needed[key] = reply
        elif key == reply_key(index, marks[index]):
            message = _as_written(working.messages[index], reply, traits)
            if message != working.messages[index]:
                working.messages[index], needed[key] = message, reply
                working.adjustments["reply-restored"] = "The model has its turns as it wrote them."
    return needed


def _as_written(message: Json, reply: Reply, traits: TemplateTraits) -> Json:
    if reply.thought and not message.get("reasoning_content"):
        message = message | {"reasoning_content": reply.thought}
    if calls := message.get("tool_calls"):
        written = map(_as_strings, reply.arguments) if traits.has_bare_values else reply.arguments
        message = message | {"tool_calls": list(map(_with_arguments, calls, written))}
    return message


def _with_arguments(call: Json, arguments: str) -> Json:
    """Returns the same call if only its spacing differs, since the engine parses it anyway."""
    one, other = (orjson.dumps(orjson.loads(a)) for a in (call["function"]["arguments"], arguments))
    return (
        call if one == other else call | {"function": call["function"] | {"arguments": arguments}}
    )


def _as_strings(arguments: str) -> str:
    """Returns a JSON object with each value that is not a string replaced by its own text.

    A template that writes values bare then gives back the very bytes, where it would have written
    `true` as `True`, or `1.50` as `1.5`.
    """
    values, at = {}, arguments.index("{") + 1
    while (found := _MEMBER.match(arguments, at)) is not None:
        value, at = _DECODER.raw_decode(arguments, found.end())
        is_text = isinstance(value, str)
        values[orjson.loads(found[1])] = value if is_text else arguments[found.end() : at]
    return orjson.dumps(values).decode()
