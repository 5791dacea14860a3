"""What one engine has been asked to do. Its client writes this, and others only read it."""

import time
from collections.abc import Iterator
from contextlib import contextmanager

from llama_gateway.errors import EngineLost


class Waits:
    """A `with` block around each wait on the engine's work, counted for the stall watch."""

    def __init__(self) -> None:
        self.open = 0
        self.answered = 0

    def __enter__(self) -> None:
        self.open += 1

    def __exit__(self, failure: object, *_: object) -> None:
        self.open -= 1
        self.answered += failure is None


class Activity:
    """What an engine has been asked and has not yet answered."""

    def __init__(self) -> None:
        self.token_waits = Waits()
        self.unseen_waits = Waits()
        """For work that shows no tokens: reading a prompt, or an unstreamed call."""
        self.unstreamed_generations = Waits()
        self.file_transfers = Waits()
        """Saves and restores. The engine does nothing else meanwhile, in any slot."""
        self.completed = 0
        self.last_completed = 0.0
        self._images = 0
        self._lost_an_image = False

    @property
    def may_hold_image(self) -> bool:
        """A dying engine's connections break before its exit is seen."""
        return bool(self._images) or self._lost_an_image

    @contextmanager
    def working(self, *, has_images: bool = False) -> Iterator[None]:
        self._images += has_images
        try:
            yield
        except EngineLost:
            self._lost_an_image |= has_images
            raise
        finally:
            self._images -= has_images
        self.completed += 1
        self.last_completed = time.monotonic()
        self._lost_an_image = False
