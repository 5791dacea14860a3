"""One configured model: its engine, its place with the scheduler, and its requests."""

import asyncio
from typing import TYPE_CHECKING

from llama_gateway.config.settings import Settings
from llama_gateway.engine.learned import launch_settings
from llama_gateway.engine.supervisor import Listener, Supervisor
from llama_gateway.serving.queueing import Line
from llama_gateway.serving.scheduler import Place
from llama_gateway.serving.warm_cache import WarmCache

if TYPE_CHECKING:
    from llama_gateway.serving.lease import Lease


class Model:
    def __init__(self, name: str, settings: Settings, listener: Listener) -> None:
        keys = settings.models[name]
        self.name = name
        self.warm_cache = WarmCache(name, settings.state_dir, keys)
        self.supervisor = Supervisor(name, settings, self.warm_cache, listener)
        self.place = Place(name, Line(keys.slots))
        self.leases: set[Lease] = set()
        self.preload: asyncio.Task[None] | None = None
        self.unloaded = asyncio.Event()
        self.update(settings)

    @property
    def queued(self) -> int:
        return sum(lease.is_queued for lease in self.leases)

    @property
    def running(self) -> int:
        return len(self.place.line.running)

    def launches_alike(self, settings: Settings) -> bool:
        """Whether its engine can go on running under these settings."""
        return self.name in settings.models and (
            self._launch(settings) == self._launch(self.supervisor.settings)
        )

    def update(self, settings: Settings) -> None:
        keys = settings.models[self.name]
        self.supervisor.update(settings)
        self.warm_cache.size_limit = settings.limits.warm_cache
        self.place.swappable = keys.kind == "chat" and not keys.pinned
        self.place.idle_unload = keys.idle_unload

    def _launch(self, settings: Settings) -> object:
        keys = settings.models[self.name]
        return launch_settings(keys), keys.warm_cache, settings.engine
