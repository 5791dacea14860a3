"""Downloads that are under way: for a terminal, for a log such as systemd's, and for status."""

import io
import logging
import sys
import threading
from typing import Any, ClassVar
from weakref import WeakSet

from tqdm import tqdm

_STEPS = 20
_WORTH_REPORTING = 1_000_000
_open: WeakSet[tqdm] = WeakSet()
log = logging.getLogger(__name__)


class Progress(tqdm):  # type: ignore[misc]
    _lock = threading.RLock()  # Or tqdm would make one that works across processes.
    monitor_interval = 0

    def __init__(self, **options: Any) -> None:
        self._steps_told, self._has_bar = 0, sys.stderr.isatty()
        known = {key: options[key] for key in ("total", "initial", "desc") if key in options}
        shown = {} if self._has_bar else {"file": io.StringIO(), "mininterval": 0, "miniters": 1}
        super().__init__(**known, **shown, unit="B", unit_scale=True)
        with self.get_lock():
            _open.add(self)

    @classmethod
    def under_way(cls) -> list[dict[str, Any]]:
        with cls.get_lock():
            return [{"name": bar.desc, "bytes": bar.n, "total": bar.total} for bar in _open]

    def close(self) -> None:
        with self.get_lock():
            _open.discard(self)
        super().close()

    def display(self, *args: Any, **options: Any) -> None:
        if self._has_bar:
            super().display(*args, **options)
        elif (self.total or 0) > _WORTH_REPORTING:
            if (steps := _STEPS * self.n // self.total) > self._steps_told:
                share = 100 * self.n // self.total
                log.info("%s: %d%% of %.2f GB", self.desc, share, self.total / 1e9)
            self._steps_told = steps
