"""How quickly one engine reads prompts and moves states, from what it was last seen to do."""

from collections import deque

from llama_gateway.tasks import now

DISK_SAVE_GUESS = 300e6
_SAMPLES = 3
# A disk that was slow may have been busy with another program. After this many seconds the guess
# holds again, so that restoring is tried anew.
_SAMPLE_LIFE = 600


class Rate:
    """A speed, taken as the best of the last few samples, so that one slow one changes nothing."""

    def __init__(self, guess: float, *, trusts_one_sample: bool = False) -> None:
        self.guess = guess
        self._trusts_one_sample = trusts_one_sample
        self._samples: deque[tuple[float, float]] = deque(maxlen=_SAMPLES)

    def add(self, amount: float, seconds: float) -> None:
        self._samples.append((now(), amount / max(seconds, 1e-4)))
        if self._trusts_one_sample:
            self.guess = max(speed for _, speed in self._samples)

    @property
    def per_second(self) -> float:
        fresh = [speed for time, speed in self._samples if now() - time < _SAMPLE_LIFE]
        return max(fresh if len(fresh) == _SAMPLES else [*fresh, self.guess])


class Speeds:
    """The guesses are those of the 35B on a 12 GB card, with a SATA SSD."""

    def __init__(self) -> None:
        self.read = Rate(500, trusts_one_sample=True)
        """In tokens. The others are in bytes."""
        self.disk_restore = Rate(500e6)
        self.disk_save = Rate(DISK_SAVE_GUESS)
        self.ram_save = Rate(1500e6)
