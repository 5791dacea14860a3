"""Where a model is in its lifecycle, and the changes that are allowed."""

from enum import StrEnum


class Lifecycle(StrEnum):
    """What a model's engine is doing, which the API and `status` show as its `state`."""

    STOPPED = "stopped"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    FAILED = "failed"


_SUCCESSORS = {
    Lifecycle.STOPPED: {Lifecycle.STARTING},
    Lifecycle.STARTING: {Lifecycle.READY, Lifecycle.BACKOFF, Lifecycle.FAILED, Lifecycle.STOPPING},
    Lifecycle.READY: {Lifecycle.BACKOFF, Lifecycle.STOPPING},
    Lifecycle.BACKOFF: {Lifecycle.STARTING, Lifecycle.FAILED, Lifecycle.STOPPING},
    Lifecycle.FAILED: {Lifecycle.STARTING, Lifecycle.STOPPING},
    Lifecycle.STOPPING: {Lifecycle.STOPPED},
}


def check_transition(before: Lifecycle, after: Lifecycle) -> None:
    if after not in _SUCCESSORS[before]:
        raise RuntimeError(f"A model that is {before} cannot become {after}.")
