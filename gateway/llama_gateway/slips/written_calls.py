"""Reads tool calls that a model wrote as text, in Qwen's XML or as JSON.

Nothing is repaired or completed. A call counts only if it is whole and fits its tool's schema.
"""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import orjson

from llama_gateway.dialects.wire import Json
from llama_gateway.slips.arguments import fits, types_of

OPENING_TAG, _CLOSING_TAG, FUNCTION_TAG = "<tool_call>", "</tool_call>", "<function="
_PARAMETER_TAG, _FUNCTION_END = "<parameter=", "</function>"
_SPACE = re.compile(r"\s*")
_PARAMETER = re.compile(
    r"<parameter=([^>\n]+)>\n?(.*?)\n?</parameter>\s*(?=<parameter=|</function>)", re.DOTALL
)
_NAME_KEYS = ("name", "tool_name", "tool")
_ARGUMENT_KEYS = ("arguments", "parameters", "args")
_FIRST_KEY = re.compile(r'\{\s*(?:"([^"]*)("?)(?:\s*:\s*"([^"]*)("?))?|$)')
# JSON that breaks off inside `false` or a \u escape fails up to this far before its end.
_LONGEST_BROKEN_ENDING = 6
_DECODER = json.JSONDecoder()


class WrittenCall(NamedTuple):
    """A tool call that was found in text."""

    name: str
    arguments: Json


class NotCalls(Exception):
    """The text is not a row of calls, however it goes on."""


class _Unfinished(Exception):
    """The text ends in what may still become a call."""


class CallReader:
    """Reads calls to the tools of one request."""

    def __init__(self, tools: Sequence[Json]) -> None:
        self._schemas: Mapping[str, Json] = {
            tool["function"]["name"]: tool["function"]["parameters"] for tool in tools
        }

    def read(self, text: str) -> list[WrittenCall] | None:
        """Returns the calls that make up the whole text, or None if it breaks off inside one.

        Raises `NotCalls` as soon as no further text could make it a row of calls.
        """
        calls, at = [], _after_space(text, 0)
        try:
            while at < len(text):
                call, at = self._read_call(text, at)
                calls.append(call)
        except _Unfinished:
            return None
        except RecursionError:
            raise NotCalls from None
        return calls or None

    def _read_call(self, text: str, at: int) -> tuple[WrittenCall, int]:
        if _begins(text, at, [OPENING_TAG]):
            at = _after_space(text, at + len(OPENING_TAG))
        is_xml = _begins(text, at, [FUNCTION_TAG])
        call, at = self._read_xml(text, at) if is_xml else self._read_json(text, at)
        if not fits(call.arguments, self._schemas[call.name], allows_blanks=bool(is_xml)):
            raise NotCalls
        at = _after_space(text, at)
        if at < len(text) and _begins(text, at, [_CLOSING_TAG]):
            at = _after_space(text, at + len(_CLOSING_TAG))
        return call, at

    def _read_xml(self, text: str, at: int) -> tuple[WrittenCall, int]:
        at += len(FUNCTION_TAG)
        if not (opening := _begins(text, at, [f"{name}>" for name in self._schemas])):
            raise NotCalls
        name, at = opening[:-1], _after_space(text, at + len(opening))
        arguments: Json = {}
        while (tag := _begins(text, at, [_PARAMETER_TAG, _FUNCTION_END])) == _PARAMETER_TAG:
            if not (found := _PARAMETER.match(text, at)):
                raise _Unfinished
            # A missing closing tag would put the next parameter into this one's value.
            if found[1] in arguments or _PARAMETER_TAG in found[2]:
                raise NotCalls
            arguments[found[1]] = _value(found[2], types_of(self._schemas[name], found[1]))
            at = found.end()
        if not tag:
            raise NotCalls
        return WrittenCall(name, arguments), at + len(_FUNCTION_END)

    def _read_json(self, text: str, at: int) -> tuple[WrittenCall, int]:
        if not self._may_open_json_call(text, at):
            raise NotCalls
        try:
            _, end = _DECODER.raw_decode(text, at)
            found = orjson.loads(text[at:end])
        except ValueError as error:
            is_near_end = getattr(error, "pos", 0) >= len(text) - _LONGEST_BROKEN_ENDING
            raise _Unfinished if is_near_end or "Unterminated" in str(error) else NotCalls from None
        name, arguments = _name_and_arguments(found)
        if not (isinstance(name, str) and name in self._schemas and isinstance(arguments, dict)):
            raise NotCalls
        return WrittenCall(name, arguments), end

    def _may_open_json_call(self, text: str, at: int) -> bool:
        """Judges by the first key, so that other JSON is not held back until it ends."""
        if not (found := _FIRST_KEY.match(text, at)):
            return False
        key, key_end, value, value_end = found.groups("")
        keys = [*_NAME_KEYS, *_ARGUMENT_KEYS, *self._schemas]
        if not key_end:
            return any(known.startswith(key) for known in keys)
        return value in self._schemas if key in _NAME_KEYS and value_end else key in keys


def _name_and_arguments(found: Json) -> tuple[object, object]:
    """Takes `{"name": …, "arguments": …}` in its common spellings, and `{NAME: ARGUMENTS}`."""
    if len(found) == 1:
        return next(iter(found.items()))
    names = [found[key] for key in _NAME_KEYS if key in found]
    arguments = [found[key] for key in _ARGUMENT_KEYS if key in found]
    if not (len(found) == 2 and names and arguments):
        raise NotCalls
    return names[0], arguments[0]


def _value(text: str, types: set[str]) -> Any:
    """Reads a parameter as the engine does: as JSON where that gives another allowed type."""
    if types != {"string"}:
        with suppress(orjson.JSONDecodeError):
            value = orjson.loads(text)
            if "string" not in types or _JSON_TYPES[type(value)] & (types - {"string"}):
                return value
    return text


_JSON_TYPES: Mapping[type, set[str]] = {
    dict: {"object"},
    list: {"array"},
    str: {"string"},
    int: {"integer", "number"},
    float: {"number"},
    bool: {"boolean"},
    type(None): {"null"},
}


def _begins(text: str, at: int, options: Sequence[str]) -> str | None:
    """Returns the option that stands at this place. The text may also break off inside one."""
    if found := next((option for option in options if text.startswith(option, at)), None):
        return found
    if any(len(text) - at < len(option) and option.startswith(text[at:]) for option in options):
        raise _Unfinished
    return None


def _after_space(text: str, at: int) -> int:
    found = _SPACE.match(text, at)
    assert found
    return found.end()
