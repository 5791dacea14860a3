"""What the gateway remembers of one conversation: the text that the model has read and written."""

import re
import zlib
from typing import Any, Literal

import orjson
from pydantic import BaseModel

from llama_gateway.dialects.wire import Json
from llama_gateway.shaping.messages import parts_of

REMINDER_TAG = "<system-reminder>"
REMINDER = re.compile(r"<system-reminder>.*?</system-reminder>", re.DOTALL)


class Note(BaseModel):
    """What the model was told, in one message, of changes to the text before it."""

    message: int
    changes: dict[str, str]
    """In words, by what was changed: `system`, `calls`, `tool NAME` or `message INDEX`.

    A change that needs no telling has no words.
    """


class Reply(BaseModel):
    """What the model wrote in one turn, and a client may drop or respell."""

    thought: str = ""
    arguments: list[str] = []
    """Of each call, as the engine gave them."""


class Outline(BaseModel):
    """Enough of a conversation's last request to find it. The system message is not counted."""

    version: Literal[1] = 1
    owner: str
    model: str
    session: str = ""
    marks: list[int] = []
    """Of each message as the client sent it. See `mark_of`."""
    reply_mark: int | None = None
    system_mark: int = 0
    tools_mark: int = 0
    """The same for any order of the tools and their keys."""
    plain_prefix: tuple[int, int] | None = None
    """The size and checksum of its tools and messages, if nothing in them needs rewriting."""


class Memory(Outline):
    """The text is what the model has read, which may be older than the client's."""

    system: Json | None = None
    tools: list[Json] = []
    reminded: dict[int, Json] = {}
    """The messages that hold reminders from the agent, which it may change later."""
    notes: list[Note] = []
    replies: dict[str, Reply] = {}
    """By `reply_key`."""
    tokens_per_byte: float = 0.25


def text_in(content: str | list[Json]) -> str:
    """Returns a message's content as text, with any other part as its JSON."""
    if isinstance(content, str):
        return content
    return "\n".join(part.get("text") or orjson.dumps(part).decode() for part in parts_of(content))


def mark_of(message: Json) -> int:
    """Returns a checksum of what a message says, without its thought and its agent's reminders."""
    text = text_in(message["content"])
    if REMINDER_TAG in text:
        text = REMINDER.sub("", text)
    mark = zlib.crc32(text.strip().encode(), len(message["role"]))
    for call in message.get("tool_calls", ()):
        mark ^= checksum_of(
            [mark, call["function"]["name"], _parsed(call["function"]["arguments"])]
        )
    return mark


def checksum_of(value: object) -> int:
    """Returns a checksum that does not depend on the order of keys."""
    return zlib.crc32(orjson.dumps(value, option=orjson.OPT_SORT_KEYS))


def reply_key(index: int, mark: int) -> str:
    return f"{index}:{mark}"


def _parsed(arguments: str) -> Any:
    """Parses a call's arguments for comparing. JavaScript clients give 2.0 back as 2."""

    def alike(value: Any) -> Any:
        if isinstance(value, dict):
            return {key: alike(inner) for key, inner in value.items()}
        if isinstance(value, list):
            return list(map(alike, value))
        return float(value) if type(value) is int else value

    try:
        return alike(orjson.loads(arguments))
    except (orjson.JSONDecodeError, RecursionError):
        return arguments
