"""Download progress for a log, such as systemd's or Docker's, where a bar would not show."""

import io
import logging
import sys
from typing import Any

from tqdm import tqdm

_STEPS = 20
_WORTH_REPORTING = 1_000_000
log = logging.getLogger(__name__)


class LoggedProgress(tqdm):  # type: ignore[misc]
    def __init__(self, **options: Any) -> None:
        self._steps_told = 0
        known = {key: options[key] for key in ("total", "initial", "desc") if key in options}
        super().__init__(**known, file=io.StringIO(), mininterval=0, miniters=1)

    def display(self, *_: object, **__: object) -> None:
        if (self.total or 0) > _WORTH_REPORTING and (
            steps := _STEPS * self.n // self.total
        ) > self._steps_told:
            self._steps_told = steps
            log.info("%s: %d%% of %.2f GB", self.desc, 100 * self.n // self.total, self.total / 1e9)


def progress_bar(name: str, size: int) -> tqdm:
    kind = tqdm if sys.stderr.isatty() else LoggedProgress
    return kind(total=size, desc=name, unit="B", unit_scale=True)
