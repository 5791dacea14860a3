"""Lets a compaction that quotes its conversation as text go on from the conversation itself."""

from collections.abc import Awaitable, Callable
from itertools import takewhile

import orjson

from llama_gateway.catalog.template import TemplateTraits
from llama_gateway.conversations.memories import Memories
from llama_gateway.conversations.memory import text_in
from llama_gateway.conversations.quoted_history import QuotedHistory
from llama_gateway.conversations.sketches import split
from llama_gateway.pipeline.rewriters.origin import Origin
from llama_gateway.shaping import history
from llama_gateway.shaping.messages import media_parts
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.side_requests import Side

# The conversation is longer than its quotation, and so much context must be left for the summary.
_SUMMARY_TOKENS = 8192
_FEWEST_BYTES_PER_TOKEN = 2


async def unquote_history(
    given: Shaped,
    origin: Origin,
    memories: Memories,
    rewrite: Callable[[Shaped], Awaitable[Shaped]],
) -> Shaped | None:
    """Returns the request with its conversation's own messages, if that halves the reading.

    `rewrite` gives a request the system message and the tools that the model has read.
    """
    is_candidate = origin.side is Side.COMPACTION and given.turns == 1 and not given.has_images
    if not (is_candidate and origin.keys.steady_prompt):
        return None
    prompts = memories.recent_prompts(origin.owner, origin.model.name)
    if not (unquoted := _with_own_messages(given, origin, prompts)):
        return None
    request = await rewrite(unquoted)
    cached_tokens, unread_bytes = origin.model.cache.estimate(request)
    most_tokens = cached_tokens + unread_bytes // _FEWEST_BYTES_PER_TOKEN + _SUMMARY_TOKENS
    unread_bytes += _bytes_rendered_anew(request, origin.profile.traits)
    if 2 * unread_bytes > len(given.prompt) or most_tokens > origin.model.supervisor.context:
        return None
    reason = "The model has read the conversation that this request quotes."
    return request.with_options({}, {"history-unquoted": reason})


def _bytes_rendered_anew(request: Shaped, traits: TemplateTraits) -> int:
    """Returns the size of the turns whose thoughts a template drops once the instruction follows.

    Those are the turns since the user's last question. The cache compares requests, and so does
    not see that.
    """
    if traits.can_keep_thoughts and request.rendering_options(traits).get("preserve_thinking"):
        return 0
    earlier = reversed(orjson.loads(request.prompt)[:-1])
    return len(orjson.dumps(list(takewhile(lambda message: message["role"] != "user", earlier))))


def _with_own_messages(given: Shaped, origin: Origin, prompts: list[bytes]) -> Shaped | None:
    """Returns the request with the messages of the prompt that it quotes most of."""
    *system, question = orjson.loads(given.prompt)
    quoted = QuotedHistory(text_in(question["content"]))
    versions = (quoted.unquoted(split(orjson.loads(prompt))[1]) for prompt in prompts)
    messages = max(filter(None, versions), key=len, default=[])
    has_reply = any(message["role"] == "assistant" for message in messages)
    if not has_reply or any(media_parts(messages)):
        return None
    return given.with_messages(history.rewrite([*system, *messages], origin.profile.traits, {}))
