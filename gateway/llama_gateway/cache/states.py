"""What the engine has read, wherever it lies now: in a slot, in its RAM cache or in a file."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Generic, NamedTuple, TypeVar

from llama_gateway.cache.prefixes import Outline, Point, Prompt
from llama_gateway.shaping.shaped import Shaped

_NEAREST = 16
_MOST_PARKED = 128
_MOST_PROMPT_BYTES = 16 * 1024**2


@dataclass(eq=False, kw_only=True)
class State:
    outline: Outline
    points: tuple[Point, ...] | None
    """In order. None for a model that can read on from anywhere."""
    tokens: int
    """With its last reply."""
    size: int
    used: float
    is_continued: bool
    """It has had a second turn, or several prompts begin with it."""


@dataclass(eq=False, kw_only=True)
class LiveState(State):
    shaped: Shaped | None = None
    """Until it has been offered to a file. Only its prompt can fetch it from the RAM cache."""
    awaits_tool: bool = False
    is_paused: bool = False
    has_adapter: bool = False


SomeState = TypeVar("SomeState", bound=State)
_Found = TypeVar("_Found", bound=State, covariant=True)


class Match(NamedTuple, Generic[_Found]):
    state: _Found
    shared: int
    """Bytes."""
    resume: Point
    """The last place that the prompt could be read on from."""

    @property
    def is_whole(self) -> bool:
        return self.shared == self.state.outline.end.offset

    @property
    def shared_tokens(self) -> int:
        return tokens_at(self.state.outline, self.shared)


START = Point(0, 0)


def tokens_at(outline: Outline, offset: int) -> int:
    return outline.end.tokens * offset // max(outline.end.offset, 1)


def match(prompt: Prompt, state: SomeState) -> Match[SomeState]:
    shared = prompt.shares(state.outline)
    if state.points is None:
        return Match(state, shared, Point(shared, tokens_at(state.outline, shared)))
    for point in reversed(state.points) if shared else ():
        if prompt.reaches(point, shared):
            return Match(state, max(shared, point.offset), point)
    return Match(state, shared, START)


def matches(prompt: Prompt, states: Sequence[SomeState]) -> list[Match[SomeState]]:
    """Of those that could matter: the ones that it contains, and the few that share most."""
    if len(states) <= _NEAREST:
        return [match(prompt, state) for state in states]
    mine = prompt.marks
    rows = [(state, state.outline.marks) for state in states]
    within = [
        s for s, marks in rows if 0 < (n := len(marks)) <= len(mine) and marks[-1] == mine[n - 1]
    ]
    low, high, nearest = 0, len(mine), []
    while low < high:
        block = (low + high) // 2
        deeper = [row for row in rows if len(row[1]) > block and row[1][block] == mine[block]]
        if len(deeper) > _NEAREST:
            rows, low = deeper, block + 1
        else:
            nearest, high = deeper, block
    chosen = dict.fromkeys([*within, *(state for state, _ in (*nearest, *rows[-_NEAREST:]))])
    return [match(prompt, state) for state in chosen]


@dataclass
class Holdings:
    """What one engine is believed to hold. Its RAM cache cannot be listed, so it is mirrored."""

    slots: list[LiveState | None]
    ram_limit: float
    parked: list[LiveState] = field(default_factory=list)
    """Oldest first, which is the order in which the engine drops them."""

    @property
    def states(self) -> list[LiveState]:
        return [*filter(None, self.slots), *self.parked]

    def can_park(self, state: LiveState) -> bool:
        return state.size <= self.ram_limit

    def park(self, state: LiveState | None) -> None:
        if not state or not self.can_park(state):
            return
        self.parked = [*self.parked[-_MOST_PARKED:], state]
        while sum(other.size for other in self.parked) > self.ram_limit:
            del self.parked[0]
        room = _MOST_PROMPT_BYTES
        for other in reversed(self.parked):
            room -= len(other.shaped.prompt) if other.shaped else 0
            if room < 0 and other is not state:
                other.shaped = None

    def displace(self, slot: int) -> None:
        """The engine chose this slot itself, and so has parked what it held."""
        state, self.slots[slot] = self.slots[slot], None
        self.park(state)

    def forget(self, state: LiveState) -> None:
        self.parked = [other for other in self.parked if other is not state]
        self.slots = [None if other is state else other for other in self.slots]
