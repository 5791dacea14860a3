"""Rewrites one chat request from its remembered conversation, and remembers it afterwards."""

from dataclasses import replace

import orjson

from llama_gateway.conversations.memories import Found, Memories, plain_checksum
from llama_gateway.conversations.memory import (
    REMINDER_TAG,
    Memory,
    Reply,
    checksum_of,
    mark_of,
    reply_key,
    text_in,
)
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.rewriters.compaction import unquote_history
from llama_gateway.pipeline.rewriters.origin import Origin
from llama_gateway.pipeline.rewriters.own_replies import restore_replies
from llama_gateway.pipeline.rewriters.steady_prompt import keep_steady, with_notes
from llama_gateway.pipeline.rewriters.tool_order import keep_tool_order, tools_mark
from llama_gateway.pipeline.rewriters.working_prompt import WorkingPrompt
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.side_requests import Side
from llama_gateway.shaping.tools import forbid_calls

# A prompt of fewer bytes cannot have enough tokens for a note to pay.
_FEWEST_STEADY_BYTES = 4096


class Rewriting:
    """Rewrites one request, and remembers it once it has ended.

    `request` is what the engine is sent, and `as_given` what the client asked for.
    """

    def __init__(self, memories: Memories, origin: Origin, shaped: Shaped) -> None:
        self.request = self.as_given = shaped
        self._memories, self._origin = memories, origin
        self._tools = orjson.dumps(shaped.shown_tools)
        is_on = origin.keys.steady_prompt or origin.keys.remember_replies
        self._is_wanted = is_on and shaped.form is Form.CHAT and _are_functions(shaped.shown_tools)
        self._memory: Memory | None = None
        """What will be remembered of this request."""
        self._replaced: str | None = None

    async def rewrite(self) -> None:
        origin, given = self._origin, self.as_given
        is_short = len(given.prompt) < _FEWEST_STEADY_BYTES and not given.shown_tools
        if not self._is_wanted or (is_short and given.turns == 1):
            return
        if unquoted := await unquote_history(given, origin, self._memories, self._rewrite_other):
            self.request, self._is_wanted = unquoted, False  # No request will go on from it.
            return
        if self._memories.goes_on_plainly(
            origin.owner, origin.model.name, self._tools, given.prompt
        ):
            return
        working, self._memory = self._begin()
        if not (found := self._closest(working)) or not (
            old := await self._memories.load(found.name)
        ):
            return
        working.memory, working.shared, new = old, found.shared, self._memory
        if origin.keys.remember_replies:
            new.replies = restore_replies(working, new.marks, origin.profile.traits)
        if origin.keys.steady_prompt:
            keep_tool_order(working)
            working = self._steadied(working, found)
        self.request = self._request_of(working)
        new.system, new.tools, new.notes = working.system, working.tools, working.notes
        new.reminded = _reminded(working)

    def go_back(self) -> Shaped | None:
        """Gives up the rewriting, and returns the client's request if that is another."""
        if self.request is self.as_given:
            return None
        self.request, self._memory = self.as_given, self._begin()[1]
        return self.as_given

    def remember(self, reply: Json | None, prompt_tokens: int) -> None:
        """Keeps what the engine has read, and the `reply` that it wrote."""
        keys, given = self._origin.keys, self.as_given
        reply = None if given.prefill else reply
        is_long = len(given.prompt) >= _FEWEST_STEADY_BYTES or bool(given.shown_tools)
        has_more = keys.remember_replies and bool(
            reply and (reply["reasoning_content"] or reply["tool_calls"])
        )
        if not (prompt_tokens and self._is_wanted):
            return
        if not (
            (keys.steady_prompt and is_long) or has_more or (self._memory and self._memory.replies)
        ):
            return
        if not (memory := self._memory):
            working, memory = self._begin()
            self._closest(working, memory)
        memory.reply_mark = mark_of(reply) if reply else None
        if reply and has_more:
            arguments = [call["function"]["arguments"] for call in reply["tool_calls"]]
            key = reply_key(len(memory.marks), mark_of(reply))
            memory.replies[key] = Reply(thought=reply["reasoning_content"], arguments=arguments)
        memory.tokens_per_byte = prompt_tokens / (len(self.request.prompt) + len(self._tools))
        if self.request is given and not memory.replies:
            size = len(given.prompt) - 1  # Without the bracket that ends the list.
            memory.plain_prefix = size, plain_checksum(self._tools, given.prompt, size)
        self._memories.keep(memory, given.prompt, self._replaced, may_write=keys.warm_cache)

    async def _rewrite_other(self, shaped: Shaped) -> Shaped:
        await (other := Rewriting(self._memories, self._origin, shaped)).rewrite()
        return other.request

    def _begin(self) -> tuple[WorkingPrompt, Memory]:
        """Returns the client's request in parts, and the memory of it as it is."""
        origin = self._origin
        memory = Memory(owner=origin.owner, model=origin.model.name, session=origin.session)
        working = WorkingPrompt.of(self.as_given, memory)
        memory.marks = list(map(mark_of, working.messages))
        memory.system, memory.tools, memory.reminded = (
            working.system,
            working.tools,
            _reminded(working),
        )
        memory.system_mark = (
            checksum_of(text_in(working.system["content"])) if working.system else 0
        )
        memory.tools_mark = tools_mark(working.tools)
        return working, memory

    def _closest(self, working: WorkingPrompt, new: Memory | None = None) -> Found | None:
        """Finds the conversation to take text from, and notes whether this request continues it."""
        new = new or working.memory
        if not (relatives := self._memories.relatives(new)):
            return None
        found, side = relatives[0], self._origin.side
        is_own_kind = found.outline.system_mark == new.system_mark
        if side and working.system:
            # As the next of its own kind it is cheaper, unless much has been said since.
            own_kind = [one for one in relatives if one.outline.system_mark == new.system_mark]
            found, is_own_kind = (own_kind or relatives)[0], bool(own_kind)
            longest = max(relatives, key=lambda one: one.shared)
            since = sum(working.sizes[found.shared : longest.shared])
            if since > len(text_in(working.system["content"])) + len(self._tools):
                found, is_own_kind = longest, False
        goes_on = 0 < found.shared >= len(found.outline.marks) - 1
        if goes_on and (is_own_kind or not side):
            self._replaced = found.name
        return found

    def _steadied(self, working: WorkingPrompt, found: Found) -> WorkingPrompt:
        """Returns the prompt with the text that was read, if the cache still has that."""
        origin, steady = (
            self._origin,
            replace(working, messages=list(working.messages), adjustments={}),
        )
        is_same_session = bool(origin.session) and origin.session == found.outline.session
        assert self._memory
        # Two people's chats may begin alike. One has gone on only if it holds one of the replies.
        follows = self._memory.marks[found.shared : found.shared + 1] == [found.outline.reply_mark]
        has_reply = follows or any(
            m["role"] == "assistant" for m in working.messages[: found.shared]
        )
        keep_steady(
            steady,
            may_change_system=is_same_session or (found.shared > 0 and has_reply),
            is_side_request=origin.side in (Side.MEMORY, Side.COMPACTION),
        )
        if steady.notes and not origin.model.cache.may_hold_beginning(self._request_of(steady)):
            return working
        steady.adjustments |= working.adjustments
        return steady

    def _request_of(self, working: WorkingPrompt) -> Shaped:
        given = self.as_given
        has_other_tools = orjson.dumps(working.tools) != self._tools
        if not (working.adjustments or has_other_tools):
            return given
        shaped = given.with_messages([*filter(None, [working.system]), *with_notes(working)])
        options: Json = {}
        if has_other_tools:
            shown = given.options.get("chat_template_kwargs", {}) | {"tools": working.tools}
            options["chat_template_kwargs"] = shown
            if "tools" not in given.options:
                shown.setdefault("preserve_thinking", True)  # As a request with tools has.
                options |= forbid_calls(working.tools, self._origin.profile) | _own_bias(given)
        ordered = {"tool-order": "The tools keep the order in which the model has read them."}
        is_reordered = has_other_tools and not working.notes
        return shaped.with_options(options, working.adjustments | (ordered if is_reordered else {}))


def _are_functions(tools: object) -> bool:
    """Tells whether all tools are plain functions.

    Tools that a client gives to the template itself may have any shape.
    """
    return isinstance(tools, list) and all(map(_is_function, tools))


def _is_function(tool: object) -> bool:
    match tool:
        case {"function": {"name": str(), "description": str(), "parameters": _}}:
            return True
    return False


def _own_bias(shaped: Shaped) -> Json:
    return {key: shaped.options[key] for key in ("logit_bias",) if key in shaped.options}


def _reminded(working: WorkingPrompt) -> dict[int, Json]:
    return {
        index: message
        for index, message in enumerate(working.messages)
        if message["role"] == "user" and REMINDER_TAG in text_in(message["content"])
    }
