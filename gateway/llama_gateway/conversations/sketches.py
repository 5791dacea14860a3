"""A chat request reduced to checksums, and where two such differ. No I/O and no clock."""

import os
import re
import zlib
from enum import IntEnum
from typing import Any, Literal, NamedTuple

import orjson
from pydantic import BaseModel

from llama_gateway.catalog.template import TemplateTraits
from llama_gateway.dialects.wire import Json
from llama_gateway.shaping.messages import parts_of
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.telemetry.records import CacheReason

_SYSTEM_BLOCK, _MOST_BLOCKS = 64, 1024
_MOST_NAMES = 4
# A side request ends in its instruction, after a question and a reply that may be worded anew.
_ENDING_MESSAGES = 3


class Kinship(IntEnum):
    """What a request has in common with an earlier one. A higher one is the surer sign."""

    NONE = 0
    SESSION_AND_HEAD = 1
    SOME_MESSAGES = 2
    SOME_MESSAGES_AND_HEAD = 3
    ALL_MESSAGES = 4
    ALL_MESSAGES_AND_HEAD = 5


class Sketch(BaseModel):
    """A chat request's parts as checksums, and what became of it. The journal stores it."""

    version: Literal[1] = 1
    options: dict[str, int]
    tools: list[tuple[str, int]]
    system: list[int]
    """The running checksum of each block of its text, so that a change can be placed."""
    system_size: int
    messages: list[int]
    has_reply: bool
    key: str = ""
    conversation: str = ""
    model: str = ""
    session: str = ""
    tokens: int = 0
    run: str = ""
    """The launch of the engine that answered it. Empty once that has stopped in good order."""
    state_key: str = ""
    time: float = 0

    @property
    def head(self) -> object:
        """Everything that stands before the messages."""
        return self.tools, self.system, self.options


class Difference(NamedTuple):
    """Why a request was not a plain hit, as a reason and in words."""

    reason: CacheReason
    detail: str
    message: int = 0
    """The index of the first message that differs, if the change is in the history."""


def shown_text(message: Json) -> str:
    """Returns all of a message's text that a template shows."""
    if len(message) == 2 and type(message["content"]) is str:
        return str(message["content"])
    parts = (
        part.get("text") or orjson.dumps(part).decode() for part in parts_of(message["content"])
    )
    calls = (
        c["function"]["name"] + c["function"]["arguments"] for c in message.get("tool_calls", ())
    )
    content = "\n".join(parts) if message["content"] else ""
    return "".join([content, message.get("reasoning_content", ""), *calls])


def split(messages: list[Json]) -> tuple[str, list[Json]]:
    """Returns the system text, and the messages after it."""
    if messages[0]["role"] in ("system", "developer"):
        return shown_text(messages[0]), messages[1:]
    return "", messages


def sketch_of(shaped: Shaped, traits: TemplateTraits, model: str, session: str) -> Sketch:
    """Returns the checksums by which a request's conversation is recognised."""
    system, messages = split(orjson.loads(shaped.prompt))
    messages = messages[: -1 if shaped.prefill else None]  # It comes back completed.
    marks, checksum, step = [], 0, _block_size(len(system))
    for start in range(0, len(system), step):
        marks.append(checksum := zlib.crc32(system[start : start + step].encode(), checksum))
    return Sketch.model_construct(
        options={safe_name(k): _checksum(v) for k, v in shaped.rendering_options(traits).items()},
        tools=[(safe_name(tool["function"]["name"]), _checksum(tool)) for tool in _tools(shaped)],
        system=marks,
        system_size=len(system),
        messages=[zlib.crc32(shown_text(m).encode(), len(m["role"])) for m in messages],
        has_reply=any(message["role"] == "assistant" for message in messages),
        model=model,
        session=session,
    )


def kinship(new: Sketch, old: Sketch) -> tuple[Kinship, int]:
    """Returns how surely `new` goes on from the request `old`, and the messages that they share."""
    unrelated = Kinship.NONE, 0
    mine, theirs = new.messages, old.messages
    is_same_session = bool(new.session and new.session == old.session)
    if mine[:1] != theirs[:1] and not (new.has_reply or is_same_session):
        return unrelated
    if new.session and old.session and not is_same_session and not new.has_reply:
        return unrelated
    has_same_head = new.head == old.head
    if theirs and mine[: len(theirs)] == theirs:
        is_known = has_same_head or new.has_reply or is_same_session
        kind = Kinship.ALL_MESSAGES_AND_HEAD if has_same_head else Kinship.ALL_MESSAGES
        return (kind, len(theirs)) if is_known else unrelated
    shared = len(set(mine) & set(theirs))
    # Two chats may well share a short answer, or a greeting.
    is_alike = mine[:1] == theirs[:1] or 2 * shared > len(theirs) > 2
    if new.has_reply and is_alike and (has_same_head or shared > 1):
        return Kinship.SOME_MESSAGES_AND_HEAD if has_same_head else Kinship.SOME_MESSAGES, shared
    return (Kinship.SESSION_AND_HEAD, shared) if is_same_session and has_same_head else unrelated


def replaces_ending(new: Sketch, old: Sketch) -> bool:
    """Tells whether `new` has the head of `old`, and all of its messages but the last few."""
    if new.head != old.head or len(new.messages) <= len(old.messages):
        return False
    shared = first_difference(new.messages, old.messages)
    return shared >= max(len(old.messages) - _ENDING_MESSAGES, 2)


def difference(new: Sketch, old: Sketch, texts: tuple[bytes, bytes | None]) -> Difference | None:
    """Returns the first change in the prompt. `texts` are both prompts, if the old is at hand."""
    if new.tools != old.tools:
        return Difference(CacheReason.TOOLS, f"tools changed ({_tool_changes(new, old)})")
    if new.system != old.system:
        return Difference(
            CacheReason.SYSTEM, f"the system message changed {_in_system(new, old, texts)}"
        )
    if names := sorted({name for name, _ in new.options.items() ^ old.options.items()}):
        return Difference(CacheReason.OPTIONS, f"template options changed ({', '.join(names)})")
    if (index := first_difference(new.messages, old.messages)) == len(old.messages):
        return None
    number = index + bool(new.system)
    if index == len(new.messages) or new.messages[index] in old.messages[index + 1 :][:50]:
        return Difference(CacheReason.HISTORY, f"message {number} was removed", number)
    now = split(orjson.loads(texts[0]))[1][index]
    place = ""
    if texts[1]:
        then = split(orjson.loads(texts[1]))[1][index]
        place = f" at character {first_difference(shown_text(now), shown_text(then)):,}"
    return Difference(
        CacheReason.HISTORY, f"message {number} ({now['role']}) changed{place}", number
    )


def _in_system(new: Sketch, old: Sketch, texts: tuple[bytes, bytes | None]) -> str:
    if texts[1]:
        now, then = (split(orjson.loads(text))[0] for text in (texts[0], texts[1]))
        return f"at character {first_difference(now, then):,}"
    blocks = first_difference(new.system, old.system)
    return f"after character {blocks * _block_size(new.system_size):,}"


def _tool_changes(new: Sketch, old: Sketch) -> str:
    now, then = dict(new.tools), dict(old.tools)
    changes = [f"+{name}" for name in now if name not in then]
    changes += [f"-{name}" for name in then if name not in now]
    changes += [f"~{name}" for name in now if then.get(name, now[name]) != now[name]]
    more = [f"and {len(changes) - _MOST_NAMES} more"] if len(changes) > _MOST_NAMES else []
    return " ".join([*changes[:_MOST_NAMES], *more]) or "their order"


def _tools(shaped: Shaped) -> list[Json]:
    return [t for t in shaped.shown_tools if isinstance(t, dict) and "function" in t]


def first_difference(one: Any, other: Any) -> int:
    """Returns the index at which two lists or texts first differ."""
    return len(os.path.commonprefix([one, other]))  # noqa: RUF071 - these are not paths


def _block_size(size: int) -> int:
    return _SYSTEM_BLOCK << (size // (_SYSTEM_BLOCK * _MOST_BLOCKS)).bit_length()


def _checksum(value: object) -> int:
    return zlib.crc32(orjson.dumps(value))


def safe_name(text: str) -> str:
    """Returns a client's name for something in a form that is safe in a log line."""
    return re.sub(r"[^!-~]", "?", text[:80])
