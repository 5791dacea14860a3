"""Finds the fastest candidate, given a way to measure one. It knows nothing of engines."""

import math
import statistics
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field
from typing import Literal

from llama_gateway.tuning.knobs import Candidate, directions

# The turn that is being made quick: so many new prompt tokens, and so many written.
TURN = (1000, 500)
_WORTH_KEEPING = 1.03
_LEAST_GAIN = 0.01
# Student's t for one-sided 95% confidence, by the number of rounds.
_T_VALUES = {3: 2.92, 4: 2.35, 5: 2.13}


@dataclass
class Trial:
    """One set of changes, and how it did."""

    settings: Candidate
    phase: Literal["search", "confirm"] = "search"
    outcome: Literal["measured", "dropped", "failed"] = "measured"
    speeds: list[float] = field(default_factory=list)
    prefill_tokens_per_second: float | None = None
    error: str | None = None

    @property
    def tokens_per_second(self) -> float | None:
        return statistics.harmonic_mean(self.speeds) if self.speeds else None

    @property
    def turn_seconds(self) -> float:
        if not self.tokens_per_second or not self.prefill_tokens_per_second:
            return math.inf
        return TURN[0] / self.prefill_tokens_per_second + TURN[1] / self.tokens_per_second


Measure = Callable[[Candidate, Trial | None], Awaitable[Trial]]
"""Measures a candidate, and may drop it early if it is far behind the best so far."""


class Search:
    """Looks for the settings that are fastest.

    Its fields hold the results so far at every moment, so it can be cancelled.
    """

    def __init__(
        self, start: Candidate, measure: Measure, prompt_tokens: int, cache_room: int = 0
    ) -> None:
        self.start = self.best = start
        self.trials: list[Trial] = []
        self.gain: float | None = None
        self.verdict = "Stopped before a gain could be confirmed, so the starting point stands."
        self._measure, self._bounds = measure, (prompt_tokens, cache_room)

    async def run(self, deadline: float) -> None:
        began = time.monotonic()
        leader = await self._try(self.start)
        if leader.outcome == "failed":
            self.verdict = f"The starting point fails: {leader.error}"
            return
        cost = time.monotonic() - began
        # Time is kept for the trial that is under way, and for three rounds of confirmation.
        leader = await self._climb(leader, max(deadline - 8 * cost, began + 1.5 * cost))
        if leader.settings == self.start:
            self.verdict = "Nothing tried was faster than the starting point."
        else:
            await self._confirm(leader.settings)

    async def _climb(self, leader: Trial, deadline: float) -> Trial:
        """Moves one setting at a time, each way until it gets clearly worse."""
        for knob in self.start:
            for values in directions(knob, leader.settings, *self._bounds):
                for value in values:
                    if time.monotonic() > deadline:
                        return leader
                    trial = await self._try(leader.settings | {knob: value}, best_so_far=leader)
                    if trial.turn_seconds * _WORTH_KEEPING < leader.turn_seconds:
                        leader = trial
                    elif trial.outcome != "measured" and value != "off":
                        break
        return leader

    async def _confirm(self, challenger: Candidate) -> None:
        """Checks that the winner really beats the starting point.

        Both are run again in turns, since the search's winner is partly its luckiest.
        """
        gains: list[float] = []
        while len(gains) < max(_T_VALUES):
            order = 1 if len(gains) % 2 else -1
            pair = [await self._try(c, phase="confirm") for c in [self.start, challenger][::order]]
            old, new = (trial.turn_seconds for trial in pair[::order])
            if math.inf in (old, new):
                self.verdict = "A launch failed when it was run again, so nothing is changed."
                return
            gains.append(math.log(old / new))
            if t_value := _T_VALUES.get(len(gains)):
                mean, noise = statistics.fmean(gains), statistics.stdev(gains) / len(gains) ** 0.5
                if mean - t_value * noise > _LEAST_GAIN:
                    self.best, self.gain = challenger, math.expm1(mean)
                    self.verdict = f"{self.gain:.0%} faster, over {len(gains)} interleaved rounds."
                    return
        self.verdict = "The gain did not beat the noise when run again, so nothing is changed."

    async def _try(
        self,
        candidate: Candidate,
        best_so_far: Trial | None = None,
        phase: Literal["search", "confirm"] = "search",
    ) -> Trial:
        trial = await self._measure(candidate, best_so_far)
        trial.phase = phase
        self.trials.append(trial)
        return trial
