"""Tells how far two prompts agree, from checksums that hold none of their text.

All of it is an estimate. The engine compares the real tokens, so an error here costs only time.
"""

import re
import zlib
from array import array
from bisect import bisect_left, bisect_right
from dataclasses import dataclass
from functools import cache, cached_property
from typing import NamedTuple

import orjson

from llama_gateway.catalog.template import TemplateTraits
from llama_gateway.dialects.base import Form
from llama_gateway.shaping.shaped import Shaped

_SMALLEST_BLOCK, _BLOCK_SHARE, _LONGEST = 32, 128, 2**32
_REPLY, _QUESTION = b'"role":"assistant"', b'{"role":"user","content":"'
_WRAPPER_START, _WRAPPER_END = b'[{"type":"text","text":', re.compile(rb'"}](?<!\\"}])')


@cache
def _block_ends() -> list[int]:
    """Blocks grow with their distance, so a prompt of any size has a few hundred."""
    ends = [0]
    while ends[-1] < _LONGEST:
        ends.append(ends[-1] + max(ends[-1] // _BLOCK_SHARE, _SMALLEST_BLOCK))
    return ends


class Point(NamedTuple):
    """A place from which the engine can read on."""

    offset: int
    tokens: int
    checksum: int | None = None
    """Of the bytes before it. None where the offset is only a guess."""


@dataclass(frozen=True)
class Outline:
    marks: "array[int]"
    """The running checksum at the end of each whole block."""
    end: Point


class Prompt:
    """What a request's tokens follow from, in the order in which templates render it."""

    def __init__(self, data: bytes) -> None:
        self.data = data

    @classmethod
    def of(cls, shaped: Shaped, traits: TemplateTraits) -> "Prompt":
        if shaped.form is not Form.CHAT:
            extra = orjson.dumps(shaped.options.get("input_extra"))
            return cls(b"".join([shaped.form.encode(), extra, shaped.prompt[:-1]]))
        options = orjson.dumps(rendering_options(shaped, traits), option=orjson.OPT_SORT_KEYS)
        tools = orjson.dumps(shaped.shown_tools)
        *pieces, last = _without_wrappers(shaped.prompt)
        return cls(b"".join([options, tools, *pieces, memoryview(last)[:-1]]))

    @cached_property
    def marks(self) -> "array[int]":
        ends, view = _block_ends(), memoryview(self.data)
        marks, checksum, start = array("I"), 0, 0
        for end in ends[1 : bisect_right(ends, len(view))]:
            marks.append(checksum := zlib.crc32(view[start:end], checksum))
            start = end
        return marks

    @cached_property
    def opening(self) -> int:
        """Its size up to the first reply: what other conversations may share."""
        found = self.data.find(_REPLY)
        return len(self.data) if found < 0 else found

    @property
    def last_question(self) -> int | None:
        found = self.data.rfind(_QUESTION)
        return None if found < 0 else found + len(_QUESTION)

    def point(self, offset: int, tokens: int) -> Point:
        ends = _block_ends()
        block = bisect_right(ends, offset) - 1
        rest = memoryview(self.data)[ends[block] : offset]
        return Point(offset, tokens, zlib.crc32(rest, self.marks[block - 1] if block else 0))

    def outline(self, tokens: int, size: int | None = None) -> Outline:
        size = len(self.data) if size is None else size
        return Outline(
            self.marks[: bisect_right(_block_ends(), size) - 1], self.point(size, tokens)
        )

    def shares(self, other: Outline) -> int:
        """The bytes that are surely the same. It errs low, by less than a block."""
        mine, theirs = self.marks, other.marks
        if not (mine and theirs and mine[0] == theirs[0]):
            blocks = 0
        else:
            both = range(min(len(mine), len(theirs)))
            blocks = bisect_left(both, True, key=lambda index: mine[index] != theirs[index])
        shared = _block_ends()[blocks]
        return other.end.offset if blocks == len(theirs) and self._passes(other.end) else shared

    def reaches(self, point: Point, shared: int) -> bool:
        if point.offset <= shared:
            return True
        is_in_next_block = point.offset - shared < max(shared // _BLOCK_SHARE, _SMALLEST_BLOCK)
        return is_in_next_block and self._passes(point)

    def _passes(self, point: Point) -> bool:
        return point.offset <= len(self.data) and self.point(point.offset, point.tokens) == point


def rendering_options(shaped: Shaped, traits: TemplateTraits) -> dict[str, object]:
    """Most templates heed the thinking switch only in the turn that they open."""
    options = dict(shaped.options.get("chat_template_kwargs") or {})
    options.pop("tools", None)
    if not traits.thinking_changes_history:
        options.pop("enable_thinking", None)
    return options


def _without_wrappers(messages: bytes) -> list[bytes]:
    """Clients send one message now as a string, and now as a list with one text part."""
    first, *wrapped = messages.split(_WRAPPER_START)
    return [first, *(_WRAPPER_END.sub(b'"', piece, count=1) for piece in wrapped)]
