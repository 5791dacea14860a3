"""Recognises the requests that agents make beside a conversation, by how their text begins."""

import re
from enum import StrEnum
from typing import Any, NamedTuple

from llama_gateway.dialects.wire import Json

_OPENING = 300


class Side(StrEnum):
    """The kinds of request that agents make beside a conversation."""

    TITLE = "title"
    SUGGESTION = "suggestion"
    MEMORY = "memory"
    SAFETY_CHECK = "safety check"
    COMPACTION = "compaction"


class Treatment(NamedTuple):
    """The priority and the mode that a kind of side request gets."""

    priority: str
    mode: str | None


# An agent gives up on a safety check after 10 s, and a person waits for a compaction.
TREATMENTS = {
    Side.TITLE: Treatment("low", "instruct"),
    Side.SUGGESTION: Treatment("low", "instruct"),
    Side.MEMORY: Treatment("low", "instruct"),
    Side.SAFETY_CHECK: Treatment("high", "instruct"),
    Side.COMPACTION: Treatment("normal", None),
}
# As Claude Code, Codex, OpenCode and Qwen Code word them. A person's own words seldom begin so.
_OPENINGS = {
    Side.TITLE: r"You are a title generator|Generate a concise, s[\w-]+ (?:task )?title",
    Side.SUGGESTION: r"\[SUGGESTION MODE",
    Side.MEMORY: r"You are (?:now acting as )?(?:the|a) [\w ]{0,20}memory extraction",
    Side.SAFETY_CHECK: r"You are a security (?:classifier|monitor)",
    Side.COMPACTION: r"You are [^.]{0,40}(?:context summarization|summariz\w+ (?:a )?conversation)",
}
_PATTERNS = {side: re.compile(rf"\s*(?:{opening})") for side, opening in _OPENINGS.items()}


def side_of(request: Json) -> Side | None:
    """Takes a request in any dialect, before it has been checked."""
    messages = request.get("messages") or request.get("input")
    ends = [messages[0], messages[-1]] if isinstance(messages, list) and messages else [messages]
    for holder in (request.get("system"), request.get("instructions"), *ends):
        for text in _texts(holder):
            for side, pattern in _PATTERNS.items():
                if pattern.match(text, 0, _OPENING):
                    return side
    return None


def _texts(holder: Any) -> list[str]:
    if isinstance(holder, dict):
        holder = holder.get("content") if holder.get("role") != "tool" else None
    parts = holder[-3:] if isinstance(holder, list) else [holder]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return [text for text in texts if isinstance(text, str)]
