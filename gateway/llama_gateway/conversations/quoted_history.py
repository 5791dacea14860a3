"""Turns a history that a compaction request quotes as text back into the messages it was made from.

OpenCode and Pi ask for a summary with one user message, which holds the whole conversation as
labelled text. The engine has never read it in that form, but it has read the messages. No I/O.
"""

import re
from collections.abc import Sequence
from typing import NamedTuple

from llama_gateway.conversations.memory import text_in
from llama_gateway.dialects.wire import Json

_OPENING, _CLOSING = "<conversation>\n", "\n</conversation>"
_LABEL = re.compile(r"^\[(?:(User|Assistant[a-z ]*|Tool [a-z]+)\]: |Attached )", re.MULTILINE)
_ROLES = {"User": "user", "Assistant": "assistant", "Tool result": "tool", "Tool error": "tool"}
_TRUNCATION_MARK = re.compile(r"\n\[[^\n]{0,40}truncated\]\Z")
# After an earlier compaction, a history begins with its summary, and maybe the request for it.
_MOST_SUMMARY_MESSAGES = 2
_EARLIER_SUMMARY = re.compile(r"<(?:prior|previous)-summary>\n(.{1,200})", re.DOTALL)
_ALL_ABOVE = "(The conversation is all the messages above.)"
_ABOVE_AND_MORE = "(The conversation is all the messages above, and then the following.)"


class _Quotation(NamedTuple):
    """One message's text in the quoted history, and the offset at which it ends there."""

    role: str
    text: str
    end: int


class QuotedHistory:
    """A user message's text, split into the history that it quotes and the words around that."""

    def __init__(self, text: str) -> None:
        self._before, _, rest = text.partition(_OPENING)
        self._quoted, _, self._after = rest.rpartition(_CLOSING)
        labels = list(_LABEL.finditer(self._quoted))
        ends = [*(label.start() for label in labels[1:]), len(self._quoted)]
        self._quotations = [
            _Quotation(role, _without_mark(self._quoted[label.end() : end]), end)
            for label, end in zip(labels, ends, strict=False)
            if (role := _ROLES.get(label[1]))
        ]

    def unquoted(self, history: Sequence[Json]) -> list[Json] | None:
        """Returns the messages of `history` that are quoted, and a last one with all the rest.

        It is None if the quoted history does not begin as `history` does.
        """
        first = history[:_MOST_SUMMARY_MESSAGES]
        starts = [0, *(n + 1 for n, message in enumerate(first) if self._is_summary(message))]
        count, end = max(self._agreement(history, start) for start in starts)
        if not count:
            return None
        rest = self._quoted[end:].strip()
        in_its_place = f"{_ABOVE_AND_MORE}\n\n{rest}" if rest else _ALL_ABOVE
        text = f"{self._before}{_OPENING}{in_its_place}{_CLOSING}{self._after}"
        return [*history[:count], {"role": "user", "content": text}]

    def _is_summary(self, message: Json) -> bool:
        """Tells whether a message holds the earlier summary that the request gives apart."""
        earlier = _EARLIER_SUMMARY.search(self._after)
        return bool(
            earlier and earlier[1].partition("</")[0].strip() in text_in(message["content"])
        )

    def _agreement(self, history: Sequence[Json], start: int) -> tuple[int, int]:
        """Returns how many messages are quoted in order, and the offset at which their text ends.

        It never ends between a call and its results.
        """
        quotations, agreed = iter(self._quotations), (0, 0)
        for index in range(start, len(history)):
            message = history[index]
            text = text_in(message["content"])
            if message["role"] == "assistant" and not text.strip():
                continue
            quotation = next(quotations, None)
            if not quotation or quotation.role != message["role"] or quotation.text not in text:
                break
            following = history[index + 1]["role"] if index + 1 < len(history) else None
            if following != "tool":
                agreed = index + 1, quotation.end
        return agreed


def _without_mark(text: str) -> str:
    """Removes the line with which an agent says that it has shortened a tool's result."""
    return _TRUNCATION_MARK.sub("", text.strip()).strip()
