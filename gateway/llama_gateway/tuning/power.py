"""The power that this machine's NVIDIA cards draw, where NVML is present."""

import statistics
import threading
from collections.abc import Callable
from typing import Self

_SAMPLE_EVERY = 0.1


def find_power_source() -> Callable[[], float] | None:
    """Returns a function that gives the watts of all cards together."""
    import pynvml

    def watts() -> float:
        return float(sum(map(pynvml.nvmlDeviceGetPowerUsage, cards)) / 1000)

    try:
        pynvml.nvmlInit()
        cards = [pynvml.nvmlDeviceGetHandleByIndex(n) for n in range(pynvml.nvmlDeviceGetCount())]
        return watts if watts() else None
    except pynvml.NVMLError:
        return None


class PowerMeter:
    """Samples the power for as long as its `with` block runs."""

    def __init__(self, source: Callable[[], float] | None) -> None:
        self._source = source
        self._samples: list[float] = []
        self._done = threading.Event()

    def __enter__(self) -> Self:
        if self._source:
            self._samples.append(self._source())
            threading.Thread(target=self._sample, args=[self._source], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._done.set()

    @property
    def watts(self) -> float | None:
        return statistics.fmean(self._samples) if self._samples else None

    def _sample(self, source: Callable[[], float]) -> None:
        while not self._done.wait(_SAMPLE_EVERY):
            self._samples.append(source())
