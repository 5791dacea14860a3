"""Mends a chat reply on its way to the client: stop sequences, and calls left in a thought."""

import re
import secrets
from collections.abc import Iterator, Sequence
from contextlib import suppress
from typing import Any

import orjson

from llama_gateway.dialects.assembly import assemble_chat
from llama_gateway.dialects.fields import tool_call
from llama_gateway.dialects.wire import Json
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.tools import CALL_TAG

_CALL = re.compile(rf"\s*{CALL_TAG}\s*(.*?)\s*</tool_call>\s*", re.DOTALL)
_CALL_START = re.compile(rf"{CALL_TAG}\s*(<function=|\{{)")
_FUNCTION = re.compile(r"<function=([^>\n]+)>(.*)</function>", re.DOTALL)
_PARAMETER = re.compile(r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>", re.DOTALL)
_LOOKAHEAD = 32


def _saying(choice: Json, **delta: object) -> Json:
    return {"index": choice.get("index", 0), "finish_reason": None, "delta": delta}


class Stops:
    """Holds back text that may become a stop sequence."""

    def __init__(self, stops: Sequence[str], begins_after: str) -> None:
        self.found: str | None = None
        self._stops, self._begins_after, self._held = stops, begins_after, ""

    def feed(self, choice: Json) -> Iterator[Json]:
        delta, piece = choice["delta"], choice["delta"].get("content") or ""
        if self.found:
            if choice.get("finish_reason"):
                yield choice | {"delta": {}, "finish_reason": "stop"}
            return
        if self._begins_after:  # The thought is in the text.
            self._begins_after = "" if self._begins_after in piece else self._begins_after
        elif piece:
            choice["delta"] = delta | {"content": self._release(self._held + piece)}
        elif self._held and (choice.get("finish_reason") or delta.get("tool_calls")):
            yield _saying(choice, content=self._held)
            self._held = ""
        yield choice

    def _release(self, text: str) -> str:
        if hits := [(text.find(stop), stop) for stop in self._stops if stop in text]:
            (end, self.found), self._held = min(hits), ""
            return text[:end]
        starts = range(max(len(text) - max(map(len, self._stops)), 0), len(text))
        is_open = (at for at in starts if any(s.startswith(text[at:]) for s in self._stops))
        end = next(is_open, len(text))
        self._held = text[end:]
        return text[:end]


class UnclosedThought:
    """Some builds leave a call in the thought if the model did not close that first."""

    def __init__(self, tools: Sequence[Json]) -> None:
        self._tools, self._held = tools, ""

    def feed(self, choice: Json) -> Iterator[Json]:
        delta = choice["delta"]
        piece = delta.get("reasoning_content") or ""
        if piece and (self._held or CALL_TAG in piece):
            text = self._held + piece
            start = text.index(CALL_TAG)
            is_call = len(text) - start < _LOOKAHEAD or _CALL_START.match(text, start)
            self._held = text[start:] if is_call else ""
            choice["delta"] = delta | {"reasoning_content": text[:start] if is_call else text}
        elif self._held and (delta or choice.get("finish_reason")):
            held, self._held = self._held, ""
            if choice.get("finish_reason") == "stop" and (calls := self._calls_in(held)):
                choice["finish_reason"] = "tool_calls"
                yield _saying(choice, tool_calls=calls)
            else:
                yield _saying(choice, reasoning_content=held)
        yield choice

    def _calls_in(self, text: str) -> list[Json]:
        schemas = {t["function"]["name"]: t["function"]["parameters"] for t in self._tools}
        calls = []
        for index, body in enumerate([] if _CALL.sub("", text) else _CALL.findall(text)):
            name, arguments = _parse_call(body, schemas)
            if name not in schemas:
                return []
            call = tool_call(secrets.token_hex(16), name, orjson.dumps(arguments).decode())
            calls.append({"index": index, **call})
        return calls


def _parse_call(body: str, schemas: Json) -> tuple[str, Any]:
    if not (function := _FUNCTION.fullmatch(body)):
        with suppress(ValueError, KeyError, TypeError):
            call = orjson.loads(body)
            return str(call["name"]), call["arguments"]
        return "", None
    arguments, kinds = {}, schemas.get(function[1], {}).get("properties", {})
    for key, text in _PARAMETER.findall(function[2]):
        arguments[key] = text
        if kinds.get(key, {}).get("type") != "string":
            with suppress(ValueError):
                arguments[key] = orjson.loads(text)
    return function[1], arguments


class Filters:
    def __init__(self, shaped: Shaped, inline_thought_end: str) -> None:
        options, choices = shaped.options, range(shaped.choices)
        may_call = shaped.thinking and "tools" in options and options.get("tool_choice") != "none"
        self._stops = [Stops(shaped.stops, inline_thought_end) for _ in choices if shaped.stops]
        self._calls = [UnclosedThought(options["tools"]) for _ in choices if may_call]

    @classmethod
    def of(cls, shaped: Shaped, inline_thought_end: str = "") -> "Filters | None":
        filters = cls(shaped, inline_thought_end)
        return filters if filters._stops or filters._calls else None

    @property
    def stop_found(self) -> str | None:
        """Of a reply with one choice, which can then be ended."""
        return self._stops[0].found if len(self._stops) == 1 else None

    def apply(self, chunks: list[Json]) -> list[Json]:
        if self._calls:
            chunks = [mended for chunk in chunks for mended in self._through(self._calls, chunk)]
        if self._stops:
            chunks = [mended for chunk in chunks for mended in self._through(self._stops, chunk)]
        return chunks

    def apply_to_whole(self, choice: Json) -> Json:
        message = choice["message"]
        calls = [{"index": n, **call} for n, call in enumerate(message.get("tool_calls") or ())]
        fields = message | ({"tool_calls": calls} if calls else {})
        order = ("reasoning_content", "content", "tool_calls")
        pieces = [_saying(choice, **{key: fields[key]}) for key in order if fields.get(key)]
        pieces.append(_saying(choice) | {"finish_reason": choice["finish_reason"]})
        (mended,) = assemble_chat(self.apply([{"choices": [p]} for p in pieces]))["choices"]
        return {**choice, **mended}

    def _through(self, filters: Sequence[Stops | UnclosedThought], chunk: Json) -> Iterator[Json]:
        if len(chunk["choices"]) != 1:
            yield chunk
            return
        (choice,) = chunk["choices"]
        for mended in filters[choice.get("index", 0)].feed(choice):
            yield chunk if mended is choice else chunk | {"choices": [mended]}


class HeldAnswer:
    """Keeps an answer back until it is known whether a tool call follows it."""

    def __init__(self) -> None:
        self._held: list[Json] = []

    def apply(self, chunks: list[Json], *, is_answering: bool) -> list[Json]:
        self._held += chunks
        passing = len(self._held)
        if is_answering:
            texts = (any(c["delta"].get("content") for c in k["choices"]) for k in self._held)
            passing = next((index for index, has_text in enumerate(texts) if has_text), passing)
        chunks, self._held = self._held[:passing], self._held[passing:]
        return chunks
