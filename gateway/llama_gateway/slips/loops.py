"""Tells when a thought or an answer has stopped saying anything new.

"Rescues" in docs/performance.md says how the numbers were chosen, and how well they do.
"""

import re
import zlib
from abc import ABC, abstractmethod
from collections import Counter, deque
from typing import NamedTuple

_CHECK_EVERY = 250
# A thought goes round when its last so many characters compress to less than this share.
_THOUGHT_RATIOS = {1000: 0.16, 1500: 0.18, 3000: 0.19}
# A list of figures compresses well and is still work, so it must compress this much better.
_FIGURES_SHARE, _FIGURES_FACTOR = 0.05, 0.6

# The characters for which an answer must repeat itself. Data may fill any file that a model writes.
ANSWER_WINDOW, DATA_WINDOW = 11_000, 200_000
_LONGEST_CYCLE = 2500
_PHRASE = re.compile(r"(?:[^\W\d_]+ ){4}|[\u3040-\u9fff]{8}")
_CELL_SEPARATOR = re.compile(r"[,;|\t]|</td>")
_FILLER = re.compile(r"(?i)\b(?:0x)?[\da-f]+\b|\b(?:null|none|nil|nan|true|false)\b|(\w)\1+|\\\w")
_WORD = re.compile(r"[^\W\d_]{2}")
_SHORTEST_ROW = 5

# Prose goes round when little of the window is new, much has been said twice before, and there is
# a long stretch with nothing new. A second copy of a text fails the second test, and a filled-in
# form the third.
_MOST_NEW_SHARE, _LEAST_THIRD_SHARE, _LEAST_STALE_STRETCH = 0.2, 0.4, 3000
_LEAST_PROSE_SHARE = 0.5
_SENTENCE = re.compile(r".*?(?:[.!?:] |\n+|[。！？])")  # noqa: RUF001 - Chinese stops are meant


class _Sentence(NamedTuple):
    size: int
    times_before: int
    stale_stretch: int
    """The characters since the last new sentence."""
    is_prose: bool


class _RecycledProse:
    """Finds prose that keeps coming back to the same sentences, in any order."""

    def __init__(self) -> None:
        self._unfinished, self._is_fenced = "", False
        self._counts: Counter[int] = Counter()
        self._window: deque[_Sentence] = deque()
        self._size = self._stale_stretch = 0

    def add(self, text: str) -> bool:
        text, end = self._unfinished + text, 0
        while found := _SENTENCE.match(text, end):
            self._add_sentence(found[0])
            end = found.end()
        self._unfinished = text[end:][-_CHECK_EVERY:]
        return self._stale_stretch > 0 and self._goes_round()

    def _add_sentence(self, text: str) -> None:
        self._is_fenced ^= text.lstrip().startswith("```")
        times = self._counts[key := hash(text.strip())]
        self._counts[key] += 1
        self._stale_stretch = self._stale_stretch + len(text) if times else 0
        is_prose = bool(times and not self._is_fenced and _PHRASE.search(text))
        self._window.append(_Sentence(len(text), times, self._stale_stretch, is_prose))
        self._size += len(text)
        while self._size - self._window[0].size >= ANSWER_WINDOW:
            self._size -= self._window.popleft().size

    def _goes_round(self) -> bool:
        window = self._window
        if max(sentence.stale_stretch for sentence in window) < _LEAST_STALE_STRETCH:
            return False
        new = sum(sentence.size for sentence in window if not sentence.times_before)
        third = sum(sentence.size for sentence in window if sentence.times_before > 1)
        prose = sum(sentence.size for sentence in window if sentence.is_prose)
        return (
            self._size >= ANSWER_WINDOW
            and new <= _MOST_NEW_SHARE * self._size
            and third >= _LEAST_THIRD_SHARE * self._size
            and prose >= _LEAST_PROSE_SHARE * self._size
        )


class LoopFinder(ABC):
    """Takes one text piece by piece. It looks only now and then, so a token costs little."""

    def __init__(self) -> None:
        self._unchecked = self._tail = ""

    def add(self, piece: str) -> bool:
        """Tells whether the text, with this piece, goes round."""
        self._unchecked += piece
        if len(self._unchecked) < _CHECK_EVERY:
            return False
        new, self._unchecked = self._unchecked, ""
        self._tail = (self._tail + new)[-ANSWER_WINDOW:]
        return self._goes_round(new)

    @abstractmethod
    def _goes_round(self, new: str) -> bool:
        """Judges the text, of which `new` has come since the last time."""


class ThoughtLoops(LoopFinder):
    """Finds a loop early, since closing a good thought costs little.

    Compression shows exact cycles and templates alike, such as "Wait, I'll check if X".
    """

    def __init__(self) -> None:
        super().__init__()
        self._prose = _RecycledProse()

    def _goes_round(self, new: str) -> bool:
        windows = (item for item in _THOUGHT_RATIOS.items() if item[0] <= len(self._tail))
        is_dense = any(_compresses(self._tail[-size:], ratio) for size, ratio in windows)
        return self._prose.add(new) or is_dense


class AnswerLoops(LoopFinder):
    """Finds a loop very late, and only one of verbatim repeats: cutting a good file is worse."""

    def __init__(self, *, is_json: bool = False) -> None:
        """A call's arguments are JSON. They hold files, in which only an exact cycle counts."""
        super().__init__()
        self._is_json = is_json
        self._prose = _RecycledProse()
        self._cycling = 0

    def _goes_round(self, new: str) -> bool:
        if not (cycle := _cycle_of(self._tail)):
            self._cycling = 0
            return not self._is_json and self._prose.add(new)
        self._cycling += len(new)
        if self._is_json:
            cycle = cycle[-1] + cycle[:-1] if cycle.endswith("\\") else cycle
            cycle = cycle.replace("\\n", "\n").replace("\\t", "\t")
        return ANSWER_WINDOW + self._cycling >= DATA_WINDOW or not _is_data(cycle)


def _compresses(text: str, ratio: float) -> bool:
    data = text.encode(errors="replace")
    found = len(zlib.compress(data)) / len(data)
    if found >= ratio:
        return False
    return found < ratio * _FIGURES_FACTOR or sum(map(str.isdigit, text)) < _FIGURES_SHARE * len(
        text
    )


def _cycle_of(text: str) -> str | None:
    """Returns the short piece of which a whole window is an exact repetition."""
    if len(text) < ANSWER_WINDOW:
        return None
    period = text.find(text[:_LONGEST_CYCLE], 1, 2 * _LONGEST_CYCLE)
    return text[:period] if period > 0 and text[period:] == text[:-period] else None


def _is_data(cycle: str) -> bool:
    """Tells whether a cycle could be the cells or rows of a table, a grid or a dump."""
    if _CELL_SEPARATOR.search(cycle):
        return not _PHRASE.search(2 * cycle)
    # A cycle can begin in mid-word, so it is turned to begin at a gap.
    gap = found.start() if (found := re.search(r"\s", cycle)) else 0
    cycle = cycle[gap:] + cycle[:gap]
    is_punctuation = not any(map(str.isalnum, cycle)) and len(cycle) < _SHORTEST_ROW
    return not (is_punctuation or _WORD.search(_FILLER.sub(" ", cycle)))
