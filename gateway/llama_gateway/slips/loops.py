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
_SHORTEST_ROW, _MOST_WORDS_IN_A_ROW, _MOST_CELL_LETTERS = 5, 16, 6

# Prose goes round when little of the window is new, and one of two things holds. Either much of it
# has been said twice before, with a long stretch of nothing new: that spares a text's second copy,
# and a form that is filled in again and again. Or it is the model's own deliberation, in several
# different sentences, which no file is.
_MOST_NEW_SHARE, _LEAST_THIRD_SHARE, _LEAST_PROSE_SHARE = 0.25, 0.4, 0.5
_LEAST_STALE_STRETCH, _LEAST_REPEATED = 3000, 10_000
_DELIBERATION = re.compile(r"(?i)\b(?:let me (?!know)|wait,|actually,|hmm|I should|I need to)")
_FEWEST_DELIBERATIONS = 5
_SENTENCE = re.compile(r".*?(?:[.!?:] |\n+|[。！？])")  # noqa: RUF001 - Chinese stops are meant


class _Sentence(NamedTuple):
    size: int
    times_before: int
    stale_stretch: int
    """The characters since the last new sentence."""
    is_prose: bool
    deliberation: int
    """Its hash, if it is repeated deliberation, and otherwise 0."""


class _RecycledProse:
    """Finds prose that keeps coming back to the same sentences, in any order."""

    def __init__(self) -> None:
        self._unfinished, self._is_fenced = "", False
        self._counts: Counter[int] = Counter()
        self._window: deque[_Sentence] = deque()
        self._size = self._stale_stretch = self._repeated = 0

    def add(self, text: str) -> bool:
        text, end = self._unfinished + text, 0
        while found := _SENTENCE.match(text, end):
            self._add_sentence(found[0])
            end = found.end()
        self._unfinished = text[end:][-_CHECK_EVERY:]
        return self._repeated >= _LEAST_REPEATED and self._goes_round()

    def _add_sentence(self, text: str) -> None:
        self._is_fenced ^= text.lstrip().startswith("```")
        times = self._counts[key := hash(text.strip())]
        self._counts[key] += 1
        self._stale_stretch = self._stale_stretch + len(text) if times else 0
        is_prose = bool(times and not self._is_fenced and _is_phrase(text))
        deliberation = key if is_prose and _DELIBERATION.search(text) else 0
        self._window.append(
            _Sentence(len(text), times, self._stale_stretch, is_prose, deliberation)
        )
        self._repeated += len(text) if times else 0
        self._size += len(text)
        while self._size - self._window[0].size >= ANSWER_WINDOW:
            self._size -= self._window.popleft().size

    def _goes_round(self) -> bool:
        window, size = self._window, self._size
        if sum(one.size for one in window if not one.times_before) > _MOST_NEW_SHARE * size:
            return False
        if len({one.deliberation for one in window} - {0}) >= _FEWEST_DELIBERATIONS:
            return True
        return (
            max(one.stale_stretch for one in window) >= _LEAST_STALE_STRETCH
            and sum(one.size for one in window if one.times_before > 1) >= _LEAST_THIRD_SHARE * size
            and sum(one.size for one in window if one.is_prose) >= _LEAST_PROSE_SHARE * size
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


def _is_phrase(text: str) -> bool:
    """Tells whether a text has a run of words, and is not just a row of a few equal cells."""
    return bool(_PHRASE.search(text)) and len(set(filter(str.isalpha, text))) > _MOST_CELL_LETTERS


def _is_data(cycle: str) -> bool:
    """Tells whether a cycle could be the cells or rows of a table, a grid or a dump."""
    if _CELL_SEPARATOR.search(cycle):
        is_varied = len(set(re.findall(r"[^\W\d_]+", cycle))) > _MOST_WORDS_IN_A_ROW
        return not (is_varied or _is_phrase(2 * cycle))
    # A cycle can begin in mid-word, so it is turned to begin at a gap.
    gap = found.start() if (found := re.search(r"\s", cycle)) else 0
    cycle = cycle[gap:] + cycle[:gap]
    is_punctuation = not any(map(str.isalnum, cycle)) and len(cycle) < _SHORTEST_ROW
    return not (is_punctuation or _WORD.search(_FILLER.sub(" ", cycle)))
