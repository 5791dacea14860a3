"""Where a request starts from, what is worth saving, and what goes first. No I/O and no clock."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Generic, TypeVar

from llama_gateway.cache.prefixes import Prompt
from llama_gateway.cache.states import START, Holdings, LiveState, Match, State, match, matches

FEWEST_TOKENS = 256
# Below this, a conversation's first request may well be a title or a check, and its last.
SMALL = 768
_WORTH_MOVING = 64
# Saving whenever a fifth is new keeps a crash's cost under a quarter, and all writes under five
# times the final size.
_COVERED = 0.8
_LARGE_DETOUR = 2048
_HALF_LIFE = 6 * 3600
_CONTINUED_WEIGHT = 16
_SMOOTHING = 0.3

File = TypeVar("File", bound=State)


@dataclass(frozen=True)
class Speeds:
    """Tokens a second for `read`, and bytes a second for the others. Guesses, until measured."""

    read: float = 500
    restore: float = 500e6
    save: float = 300e6

    def having_seen(self, kind: str, amount: float, seconds: float) -> "Speeds":
        old, new = getattr(self, kind), amount / max(seconds, 1e-4)
        is_guess = old == getattr(Speeds, kind)
        return replace(self, **{kind: new if is_guess else old + _SMOOTHING * (new - old)})


@dataclass(frozen=True)
class Start(Generic[File]):
    """With neither `parked` nor `file`, it goes on from what the slot holds."""

    slot: int
    resume: Match[State] | None
    parked: LiveState | None = None
    file: File | None = None
    displaced: LiveState | None = None
    """What the slot holds, if that would be lost and is worth keeping."""
    has_rival: bool = False
    """If asked to park a copy of that, the engine might take another's state out of RAM."""
    fork: int | None = None
    """The offset at which to stop and save, since other prompts share all before it."""

    @property
    def tokens(self) -> int:
        return self.resume.resume.tokens if self.resume else 0


def choose_start(
    prompt: Prompt,
    holdings: Holdings,
    free: Sequence[int],
    files: Sequence[File],
    speeds: Speeds,
    seen: Iterable[State] = (),
) -> Start[File]:
    """`seen` are states that are gone, which still show where prompts part."""
    held = {slot: match(prompt, state) for slot in free if (state := holdings.slots[slot])}
    # A slot that would lose nothing is better than one with a little more to offer.
    own = [slot for slot, found in held.items() if _is_own(prompt, found)]
    slot = max(own, key=lambda slot: held[slot].resume.tokens, default=None)
    if slot is not None and held[slot].is_whole and held[slot].shared >= 0.95 * len(prompt.data):
        return Start(slot, held[slot])
    if slot is None:
        slot = min(free, key=lambda slot: _attachment(holdings.slots[slot]))
    here, parked = held.get(slot), matches(prompt, holdings.parked)
    displaced = here and _at_risk(here)
    has_rival = bool(here and displaced and any(_is_rival(found, here) for found in parked))
    start: Start[File] = Start(slot, here, displaced=displaced, has_rival=has_rival)
    # Fetching takes it out of the RAM cache, so only its own conversation may.
    best = _best(found for found in parked if _is_own(prompt, found))
    if best and best.resume.tokens >= start.tokens + (1 if best.state.is_paused else _WORTH_MOVING):
        start = Start(slot, best, parked=best.state, displaced=displaced)
    stored = matches(prompt, files)
    at_hand = max(start.tokens - FEWEST_TOKENS, 0) if start.has_rival else start.tokens
    if found := best_file(stored, at_hand, speeds):
        start = Start(slot, found, file=found.state, displaced=displaced)
    if start.parked:
        return start
    others: list[Match[State]] = [*held.values(), *parked, *stored]
    others += [match(prompt, state) for state in seen]
    return replace(start, fork=_fork(prompt, start, others, stored))


def best_file(stored: Iterable[Match[File]], at_hand: int, speeds: Speeds) -> Match[File] | None:
    """The one that saves most time, if any beats reading on from `at_hand` tokens."""

    def saving(found: Match[File]) -> float:
        return (found.resume.tokens - at_hand) / speeds.read - found.state.size / speeds.restore

    useful = (found for found in stored if found.resume.tokens >= at_hand + _WORTH_MOVING)
    best = max(useful, key=saving, default=None)
    return best if best and saving(best) > 0 else None


def _best(matches: Iterable[Match[LiveState]]) -> Match[LiveState] | None:
    return max(matches, key=lambda found: (found.resume.tokens, found.state.used), default=None)


def _is_own(prompt: Prompt, found: Match[LiveState]) -> bool:
    return found.is_whole or found.shared > prompt.opening


def _is_rival(parked: Match[LiveState], held: Match[LiveState]) -> bool:
    return parked.shared_tokens >= max(held.shared_tokens - _WORTH_MOVING, parked.state.tokens / 4)


def _at_risk(found: Match[LiveState]) -> LiveState | None:
    state = found.state
    if found.is_whole:
        return None
    if state.is_paused:
        return state
    return state if state.tokens - found.shared_tokens >= _WORTH_MOVING else None


def _attachment(state: LiveState | None) -> tuple[bool, float]:
    return (state.tokens >= FEWEST_TOKENS or state.is_paused, state.used) if state else (False, 0)


def _fork(
    prompt: Prompt,
    start: Start[File],
    others: Sequence[Match[State]],
    stored: Sequence[Match[File]],
) -> int | None:
    parting = [m for m in others if not m.is_whole and m.state.points is not None]
    if not (furthest := max(parting, key=lambda found: found.shared, default=None)):
        return None
    resume, tokens = start.resume.resume if start.resume else START, furthest.shared_tokens
    if not resume.offset <= furthest.shared < len(prompt.data):
        return None
    if furthest.shared > prompt.opening:  # Its own history has changed, and may do so again.
        is_far = tokens - resume.tokens >= max(_LARGE_DETOUR, furthest.state.tokens / 4)
        return furthest.shared if is_far else None
    kept = max((found.resume.tokens for found in stored if found.is_whole), default=0)
    return furthest.shared if tokens - kept >= FEWEST_TOKENS else None


def unsaved_tokens(state: LiveState, prompt: Prompt, files: Sequence[State]) -> int:
    covered = 0
    for found in matches(prompt, files):
        is_same = found.state.outline.end == state.outline.end
        covered = max(covered, found.state.tokens if is_same else found.resume.tokens)
    return state.tokens - covered


def is_due(state: LiveState, unsaved: int) -> bool:
    """Whether a crash would cost too much."""
    least = FEWEST_TOKENS if state.is_continued else SMALL
    return state.tokens >= least and unsaved > max((1 - _COVERED) * state.tokens, _WORTH_MOVING)


def is_worth_keeping(state: LiveState, unsaved: int, speeds: Speeds) -> bool:
    """For one that is about to be lost: whether saving it is quicker than reading it again."""
    is_large = state.tokens >= FEWEST_TOKENS and unsaved >= _WORTH_MOVING
    return is_large and unsaved / speeds.read > state.size / speeds.save


def value(state: State, tokens: int, now: float) -> float:
    """Of having so many of its tokens kept."""
    weight = _CONTINUED_WEIGHT if state.is_continued else 1
    return float(tokens * weight * 0.5 ** (max(now - state.used, 0) / _HALF_LIFE))


def worth(state: State, read_speed: float, now: float) -> float:
    """The seconds that it saves for each byte, fading with age."""
    return value(state, state.tokens, now) / read_speed / max(state.size, 1)


Item = TypeVar("Item")


def evictions(
    items: Iterable[tuple[Item, int, float]], excess: float, below: float
) -> list[Item] | None:
    """Of (item, size, worth), the least worth that frees `excess`. None if dearer ones must go."""
    chosen = []
    for item, size, its_worth in sorted(items, key=lambda row: row[2]):
        if excess <= 0 or its_worth > below:
            break
        chosen.append(item)
        excess -= size
    return chosen if excess <= 0 else None
