"""A model's states, and the changes that are allowed between them."""

from enum import StrEnum


class State(StrEnum):
    """What a model's engine is doing, as `status` shows it."""

    STOPPED = "stopped"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    FAILED = "failed"


_SUCCESSORS = {
    State.STOPPED: {State.STARTING},
    State.STARTING: {State.READY, State.BACKOFF, State.FAILED, State.STOPPING},
    State.READY: {State.BACKOFF, State.STOPPING},
    State.BACKOFF: {State.STARTING, State.FAILED, State.STOPPING},
    State.FAILED: {State.STARTING, State.STOPPING},
    State.STOPPING: {State.STOPPED},
}


def check_transition(before: State, after: State) -> None:
    if after not in _SUCCESSORS[before]:
        raise RuntimeError(f"A model that is {before} cannot become {after}.")
