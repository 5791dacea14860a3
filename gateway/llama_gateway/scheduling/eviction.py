"""Whether a model has room in memory, and which one leaves if it has none."""

from collections.abc import Sequence

from llama_gateway.scheduling.model import ScheduledModel
from llama_gateway.scheduling.queue import BACKGROUND

# A client's next request often comes right after its last, and a swap costs far more than this.
LINGER = 0.5
# How long a busy model may keep another out.
PATIENCE = 20


def has_room(wanted: ScheduledModel, models: Sequence[ScheduledModel], max_loaded: int) -> bool:
    present = [model for model in models if not model.is_absent]
    if any(model.name == wanted.name for model in present):
        return False  # A reload has left two with this name, and they take turns.
    return not wanted.swappable or sum(model.swappable for model in present) < max_loaded


def choose_victim(
    wanted: ScheduledModel | None, models: Sequence[ScheduledModel], max_loaded: int, now: float
) -> ScheduledModel | None:
    """The model that should leave now: for `wanted`, or because `max_loaded` was lowered."""
    residents = [model for model in models if model.is_resident]
    rivals = [model for model in residents if wanted and model.name == wanted.name]
    if not rivals:
        rivals = [model for model in residents if model.swappable]
        if len(rivals) + bool(wanted and wanted.swappable) <= max_loaded:
            return None
    victim = min(rivals, key=lambda model: (not model.is_idle, model.last_grant))
    return victim if not wanted or _gives_way(victim, wanted, now) else None


def _gives_way(victim: ScheduledModel, wanted: ScheduledModel, now: float) -> bool:
    if victim.ready_since is None or victim.last_grant < victim.ready_since:
        return victim.is_idle  # Those that it was loaded for are served first.
    if victim.is_idle and now - victim.idle_since >= LINGER:
        return True
    if not (requests := [r for r in wanted.queue.waiting if r.priority != BACKGROUND]):
        return False
    defence = min((r.priority for r in victim.queue.waiting), default=victim.last_priority)
    kept_out = now - max(min(request.since for request in requests), victim.ready_since)
    return min(request.priority for request in requests) < defence or kept_out >= PATIENCE
