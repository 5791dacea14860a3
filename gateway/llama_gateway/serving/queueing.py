"""One model's line of requests: who goes next, and who gives way. No I/O and no clock."""

from collections.abc import Callable
from dataclasses import dataclass, field

PRIORITIES = {"high": 0, "normal": 1, "low": 2}
# Seconds of waiting that count as one step of priority.
AGEING = 10
AGEING_WHILE_PAUSED = 1


@dataclass(eq=False)
class Ticket:
    priority: int
    arrival: int
    since: float
    """When its present wait began."""
    width: int = 1
    """Slots. With none, it only needs the model to be loaded."""
    notify: Callable[[], None] = lambda: None
    """For whoever carries out a decision about this ticket."""
    has_run: bool = False
    pausable: bool = False
    asked_to_pause: bool = False

    def rank(self, now: float) -> tuple[float, int, int]:
        step = AGEING_WHILE_PAUSED if self.has_run else AGEING
        return self.priority - (now - self.since) // step, self.priority, self.arrival


@dataclass(eq=False)
class Line:
    slots: int
    waiting: list[Ticket] = field(default_factory=list)
    running: list[Ticket] = field(default_factory=list)
    _may_age: bool = True

    @property
    def free(self) -> int:
        return self.slots - sum(ticket.width for ticket in self.running)

    @property
    def is_busy(self) -> bool:
        """Whether a request has begun and not ended."""
        return bool(self.running) or any(ticket.has_run for ticket in self.waiting)

    def remove(self, ticket: Ticket) -> None:
        for tickets in (self.waiting, self.running):
            if ticket in tickets:
                tickets.remove(ticket)
        ticket.pausable = ticket.asked_to_pause = False

    def grant(self, now: float, *, admit_new: bool) -> list[Ticket]:
        """Start the tickets whose turn it is."""
        eligible = [ticket for ticket in self.waiting if admit_new or ticket.has_run]
        granted = [ticket for ticket in eligible if not ticket.width]
        eligible = [ticket for ticket in eligible if ticket.width]
        eligible.sort(key=lambda ticket: (ticket.priority, ticket.arrival))
        free = self.free
        while eligible and (chosen := self._choose(eligible, now)).width <= free:
            # Never two by age in a row, or a long batch would bury the urgent request.
            self._may_age = chosen is eligible[0]
            eligible.remove(chosen)
            granted.append(chosen)
            free -= chosen.width
        for ticket in granted:
            self.waiting.remove(ticket)
            self.running.append(ticket)
            ticket.has_run = True
        return granted

    def ask_to_pause(self, *, admit_new: bool) -> list[Ticket]:
        """Mark the running tickets that stand in a more urgent one's way. Gives the new ones."""
        asked = []
        room = self.free
        for ticket in sorted(self.running, key=lambda t: (-t.priority, -t.arrival)):
            urgent = [t for t in self.waiting if t.priority < ticket.priority] if admit_new else []
            should = ticket.pausable and sum(t.width for t in urgent) > room
            if should:
                room += ticket.width
                self._may_age = False  # The slot is for the urgent ticket.
                asked += [] if ticket.asked_to_pause else [ticket]
            ticket.asked_to_pause = should
        return asked

    def _choose(self, by_priority: list[Ticket], now: float) -> Ticket:
        if not self._may_age:
            return by_priority[0]
        firsts = {ticket.priority: ticket for ticket in reversed(by_priority)}
        return min(firsts.values(), key=lambda ticket: ticket.rank(now))
