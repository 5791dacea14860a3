"""The models of a running gateway. It carries out the scheduler's decisions."""

import asyncio
import time
from contextlib import suppress

from llama_gateway.config.settings import Settings
from llama_gateway.engine.failures import Cause
from llama_gateway.engine.supervisor import State, Supervisor
from llama_gateway.errors import Unavailable
from llama_gateway.serving.lease import Lease
from llama_gateway.serving.model import Model
from llama_gateway.serving.queueing import PRIORITIES
from llama_gateway.serving.scheduler import Grant, Load, Pause, Phase, Place, Scheduler
from llama_gateway.telemetry.metrics import Metrics


class Pool:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self.settings = settings
        self.models: dict[str, Model] = {}
        self.scheduler = Scheduler(settings.max_loaded)
        self.metrics = metrics
        self._by_place: dict[Place, Model] = {}
        self._unloads: set[asyncio.Task[None]] = set()
        self._timer: asyncio.TimerHandle | None = None
        self._closed = False
        self.started = int(time.time())
        self.is_draining = False
        self.config_error: str | None = None
        """Why the last reload was refused."""
        self._configure(settings)

    def admit(self, name: str, priority: str, size: int, patience: float | None) -> Lease:
        """A place in the queue. `patience` is the most seconds that the request will wait."""
        model, limits = self.models[name], self.settings.limits
        if self.is_draining:
            raise stopping()
        line = model.place.line
        if model.place.phase is not Phase.READY or line.waiting or not line.free:
            queued = [x for m in self._by_place.values() for x in m.leases if x.is_queued]
            if len(queued) >= limits.queue:
                raise _full(f"{limits.queue} requests (`limits.queue`)")
            if sum(lease.size for lease in queued) + size > limits.queue_bytes:
                raise _full(f"{limits.queue_bytes} bytes (`limits.queue_bytes`)")
        wait = min(limits.queue_wait, limits.queue_wait if patience is None else patience)
        return Lease(self, model, PRIORITIES[priority], size, wait)

    async def load(self, name: str) -> None:
        model = self.models[name]
        model.supervisor.retry()
        with Lease(self, model, PRIORITIES["normal"], 0, None) as lease:
            await lease.profile()
            await lease.acquire(0)

    async def unload(self, name: str) -> None:
        # Just after a reload there are two: the old one finishing, and the new one to follow it.
        namesakes = [model for model in self._by_place.values() if model.name == name]
        present = [model for model in namesakes if model.place.phase is not Phase.ABSENT]
        for model in namesakes:
            if model.preload:
                model.preload.cancel()
        for model in present:
            model.place.must_unload = True
            model.unloaded.clear()
        self.decide()
        for model in present:
            await model.unloaded.wait()

    def start(self) -> None:
        self._preload(self.models[self.settings.main_model])

    async def read_headers(self) -> None:
        for model in list(self.models.values()):
            await model.supervisor.read_header()

    def reconfigure(self, settings: Settings) -> None:
        """Only a model whose launch changed is replaced, once its requests have ended."""
        before, main_before = self.models, self.settings.main_model
        self._configure(settings)
        if settings.main_model != main_before:
            self.start()
        for name, old in before.items():
            if (new := self.models.get(name)) is old:
                continue
            old.place.retired = True
            if old.preload:
                old.preload.cancel()
            if new:
                new.supervisor.has_generated = old.supervisor.has_generated
                if old.place.is_staying or (
                    name == main_before and not old.supervisor.has_generated
                ):
                    self._preload(new)
        self.decide()

    async def close(self, *, save: bool) -> None:
        self._closed = True
        for model in self._by_place.values():
            self._fail_waiting(model, stopping())
        for task in [] if save else self._unloads:
            task.cancel()
        await asyncio.gather(*self._unloads, return_exceptions=True)
        await asyncio.gather(*(m.supervisor.stop(save=save) for m in self._by_place.values()))

    def decide(self) -> None:
        if self._closed:
            return
        now = time.monotonic()
        for decision in self.scheduler.decide(now):
            if isinstance(decision, Grant | Pause):
                decision.ticket.notify()
            elif isinstance(decision, Load):
                self._by_place[decision.place].supervisor.start()
            else:
                task = asyncio.create_task(self._stop(self._by_place[decision.place]))
                self._unloads.add(task)
                task.add_done_callback(self._unloads.discard)
        for place in [p for p in self._by_place if p.retired and p.phase is Phase.ABSENT]:
            if not self._by_place[place].leases:
                del self._by_place[place]
                self.scheduler.places.remove(place)
        if self._timer:
            self._timer.cancel()
        delay = self.scheduler.next_check(now)
        self._timer = asyncio.get_running_loop().call_later(delay, self.decide) if delay else None

    def state_changed(self, supervisor: Supervisor) -> None:
        for model in list(self._by_place.values()):
            if model.supervisor is supervisor:
                ready = supervisor.state is State.READY
                self.scheduler.set_ready(model.place, ready, time.monotonic())
                if supervisor.state is State.FAILED:
                    self._fail_waiting(model, supervisor.failure())
        self.decide()

    def restarted(self, supervisor: Supervisor, cause: Cause) -> None:
        self.metrics.count_restart(supervisor.name, cause)

    def _configure(self, settings: Settings) -> None:
        kept = {
            name: model for name, model in self.models.items() if model.launches_alike(settings)
        }
        self.settings = settings
        self.scheduler.max_loaded = settings.max_loaded
        self.models = {name: kept.get(name) or self._create(name) for name in settings.models}
        for model in kept.values():
            model.update(settings)

    def _create(self, name: str) -> Model:
        model = Model(name, self.settings, self)
        self._by_place[model.place] = model
        self.scheduler.places.append(model.place)
        self.metrics.introduce(name, Cause)
        return model

    def _preload(self, model: Model) -> None:
        async def preload() -> None:
            # A failure is logged, and retried, by the supervisor.
            with suppress(Unavailable), Lease(self, model, PRIORITIES["normal"], 0, None) as lease:
                await lease.acquire(0)

        if not model.preload or model.preload.done():
            model.preload = asyncio.create_task(preload())

    async def _stop(self, model: Model) -> None:
        await model.supervisor.stop()
        self.scheduler.unloaded(model.place)
        model.unloaded.set()
        self.decide()

    def _fail_waiting(self, model: Model, error: Unavailable) -> None:
        for lease in model.leases:
            lease.fail(error)


def _full(limit: str) -> Unavailable:
    return Unavailable(f"The queue is full, at {limit}. Try again shortly.", code="queue_full")


def stopping() -> Unavailable:
    return Unavailable("The gateway is stopping. Try again shortly.", code="shutting_down")
