"""Turns events into decisions: which models are in memory, and which requests run. No I/O."""

from dataclasses import dataclass
from enum import Enum, auto
from itertools import count
from typing import NamedTuple

from llama_gateway.serving.queueing import Line, Ticket

# A client's next request often comes right after its last, and a swap costs far more than this.
LINGER = 0.5
# How long a busy model may keep another out.
PATIENCE = 20
_RECHECK = 0.1


class Phase(Enum):
    ABSENT = auto()
    LOADING = auto()
    READY = auto()
    LEAVING = auto()


@dataclass(eq=False)
class Place:
    """A model, as the scheduler sees it."""

    name: str
    line: Line
    swappable: bool = True
    idle_unload: float | None = None
    phase: Phase = Phase.ABSENT
    must_unload: bool = False
    retired: bool = False
    """A reload replaced or removed it. It serves the requests that it has, and leaves."""
    has_claim: bool = False
    """Another model is leaving to make room for it."""
    ready_since: float | None = None
    last_grant: float = 0
    last_priority: int = 0
    idle_since: float = 0

    @property
    def is_staying(self) -> bool:
        return self.phase in (Phase.LOADING, Phase.READY)

    @property
    def is_idle(self) -> bool:
        return not self.line.running and not self.line.waiting


class Grant(NamedTuple):
    ticket: Ticket


class Pause(NamedTuple):
    ticket: Ticket


class Load(NamedTuple):
    place: Place


class Unload(NamedTuple):
    place: Place


Decision = Grant | Pause | Load | Unload


class Scheduler:
    """Report an event, then call `decide` and carry out what it gives."""

    def __init__(self, max_loaded: int) -> None:
        self.max_loaded = max_loaded
        self.places: list[Place] = []
        self._arrivals = count()

    def submit(self, place: Place, priority: int, width: int, now: float) -> Ticket:
        ticket = Ticket(priority, next(self._arrivals), now, min(width, place.line.slots))
        place.line.waiting.append(ticket)
        return ticket

    def requeue(self, place: Place, ticket: Ticket, width: int, now: float) -> None:
        """A ticket gives up its slots, and keeps its place in the order of arrival."""
        place.line.remove(ticket)
        ticket.since, ticket.width = now, min(width, place.line.slots)
        place.line.waiting.append(ticket)

    def leave(self, place: Place, ticket: Ticket, now: float) -> None:
        place.line.remove(ticket)
        place.idle_since = now

    def set_ready(self, place: Place, ready: bool, now: float) -> None:
        if place.is_staying:
            place.phase = Phase.READY if ready else Phase.LOADING
            if ready and place.ready_since is None:
                place.ready_since = place.idle_since = now

    def unloaded(self, place: Place) -> None:
        place.phase, place.must_unload, place.ready_since = Phase.ABSENT, False, None

    def decide(self, now: float) -> list[Decision]:
        decisions: list[Decision] = []
        claimant = self._load_what_fits(now, decisions)
        victim = self._choose_victim(claimant, now)
        for place in self.places:
            closing = place is victim or place.must_unload or self._is_finished(place, now)
            if place.is_staying and closing and not place.line.is_busy:
                place.phase = Phase.LEAVING
                decisions.append(Unload(place))
                if claimant and place is victim:
                    claimant.has_claim = True
            elif place.phase is Phase.READY:
                for ticket in place.line.grant(now, admit_new=not closing):
                    place.last_grant, place.last_priority = now, ticket.priority
                    decisions.append(Grant(ticket))
                decisions += map(Pause, place.line.ask_to_pause(admit_new=not closing))
        return decisions

    def next_check(self, now: float) -> float | None:
        """Seconds until time alone could change a decision."""
        if any(place.phase is Phase.ABSENT and place.line.waiting for place in self.places):
            return _RECHECK
        return min(
            (
                max(place.idle_since + place.idle_unload - now, _RECHECK)
                for place in self.places
                if place.idle_unload and place.phase is Phase.READY and place.is_idle
            ),
            default=None,
        )

    def _load_what_fits(self, now: float, decisions: list[Decision]) -> Place | None:
        """Gives the first model that is wanted and has no room."""
        wanted = [p for p in self.places if p.phase is Phase.ABSENT and p.line.waiting]
        wanted.sort(key=lambda p: (not p.has_claim, min(t.rank(now) for t in p.line.waiting)))
        claimant = None
        for place in wanted:
            present = [p for p in self.places if p.phase is not Phase.ABSENT]
            if any(other.name == place.name for other in present):
                continue  # Its earlier self is still finishing.
            if not place.swappable or sum(p.swappable for p in present) < self.max_loaded:
                place.phase, place.has_claim, place.must_unload = Phase.LOADING, False, False
                decisions.append(Load(place))
            else:
                claimant = claimant or place
        return claimant

    def _choose_victim(self, claimant: Place | None, now: float) -> Place | None:
        staying = [place for place in self.places if place.swappable and place.is_staying]
        if len(staying) + bool(claimant) <= self.max_loaded:
            return None
        victim = min(staying, key=lambda place: (not place.is_idle, place.last_grant))
        return victim if not claimant or _gives_way(victim, claimant, now) else None

    def _is_finished(self, place: Place, now: float) -> bool:
        if not place.is_idle:
            return False
        expired = place.idle_unload and now - place.idle_since >= place.idle_unload
        return place.retired or bool(expired and place.phase is Phase.READY)


def _gives_way(victim: Place, claimant: Place, now: float) -> bool:
    if victim.ready_since is None or victim.last_grant < victim.ready_since:
        return victim.is_idle  # Those that it was loaded for are served first.
    wanted = claimant.line.waiting
    defence = min((t.priority for t in victim.line.waiting), default=victim.last_priority)
    kept_out = now - max(min(ticket.since for ticket in wanted), victim.ready_since)
    return (
        min(ticket.priority for ticket in wanted) < defence
        or kept_out >= PATIENCE
        or (victim.is_idle and now - victim.idle_since >= LINGER)
    )
