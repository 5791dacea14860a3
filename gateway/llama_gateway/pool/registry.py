"""The one list of models. Those that a reload retired stay in it until their last request ends."""

from collections.abc import Iterator

from llama_gateway.pool.model import Model
from llama_gateway.scheduling.model import ScheduledModel


class Registry:
    """Every model of the gateway, by its name."""

    def __init__(self) -> None:
        self._models: list[Model] = []

    def __iter__(self) -> Iterator[Model]:
        return iter(self._models.copy())

    def __getitem__(self, name: str) -> Model:
        """Returns the model that new requests for this name go to."""
        return next(m for m in self._models if m.name == name and not m.scheduled.retired)

    def named(self, name: str) -> list[Model]:
        """Returns the models with this name, newest first."""
        return [model for model in reversed(self._models) if model.name == name]

    def in_memory(self, name: str) -> Model:
        """Returns the model with this name that has an engine, or else the newest."""
        return min(self.named(name), key=lambda model: model.scheduled.is_absent)

    def scheduled(self) -> list[ScheduledModel]:
        return [model.scheduled for model in self._models]

    def owner_of(self, scheduled: ScheduledModel) -> Model:
        return next(model for model in self._models if model.scheduled is scheduled)

    def add(self, model: Model) -> None:
        self._models.append(model)

    def drop_finished(self) -> None:
        for model in self:
            if model.scheduled.retired and model.scheduled.is_absent and not model.leases:
                model.files.close()
                self._models.remove(model)
