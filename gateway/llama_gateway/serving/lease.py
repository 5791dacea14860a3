"""One request's claim on a model, from its arrival to its end."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from typing import Protocol, Self

from llama_gateway.catalog.profile import Profile
from llama_gateway.config.settings import Settings
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.supervisor import State
from llama_gateway.errors import GatewayError, Unavailable
from llama_gateway.serving.model import Model
from llama_gateway.serving.queueing import Ticket
from llama_gateway.serving.scheduler import Scheduler
from llama_gateway.telemetry.metrics import Metrics


class Dispatcher(Protocol):
    scheduler: Scheduler
    settings: Settings
    metrics: Metrics

    def decide(self) -> None: ...


class Lease:
    """Leaving the `with` block gives up the slot, or the place in the queue."""

    def __init__(
        self, pool: Dispatcher, model: Model, priority: int, size: int, wait: float | None
    ) -> None:
        self.model = model
        self.size = size
        self.on_pause_request: Callable[[], None] | None = None
        self._pool = pool
        self._priority = priority
        self._deadline = None if wait is None else time.monotonic() + wait
        self._ticket: Ticket | None = None
        self._granted: asyncio.Future[None] | None = None

    def __enter__(self) -> Self:
        self.model.leases.add(self)
        return self

    def __exit__(self, *_: object) -> None:
        self.model.leases.discard(self)
        if self._ticket:
            self._pool.scheduler.leave(self.model.place, self._ticket, time.monotonic())
        self._pool.decide()

    @property
    def is_queued(self) -> bool:
        """Loading a model on purpose is no request, and has no size."""
        return bool(self.size) and self._ticket not in self.model.place.line.running

    @property
    def may_be_paused(self) -> bool:
        return self._priority > 0 and self.model.supervisor.model.preempt

    @property
    def has_rivals(self) -> bool:
        return bool(self.model.place.line.waiting)

    @property
    def asked_to_pause(self) -> bool:
        return bool(self._ticket and self._ticket.asked_to_pause)

    async def profile(self) -> Profile:
        supervisor = self.model.supervisor
        if supervisor.known_profile:
            return supervisor.known_profile
        try:
            async with self._until(self._deadline):
                return await supervisor.profile()
        except Unavailable:
            raise
        except GatewayError as error:
            raise Unavailable(
                f"{supervisor.name} cannot start. {error}", code="model_failed"
            ) from None

    async def acquire(self, width: int) -> Instance:
        scheduler = self._pool.scheduler
        self._ticket = scheduler.submit(self.model.place, self._priority, width, time.monotonic())
        self._ticket.notify = self._notify
        return await self._turn(self._deadline)

    async def resume_later(self) -> Instance:
        """Give way to a more urgent request. Ageing makes sure that the wait ends."""
        assert self._ticket
        self._pool.metrics.count_preemption(self.model.name)
        self._requeue(self._ticket.width)
        return await self._turn(None)

    async def retry_alone(self) -> Instance:
        """With every slot, so that a request which kills the engine takes no other with it."""
        self._requeue(self.model.place.line.slots)
        if self._deadline and self._deadline > time.monotonic():
            return await self._turn(self._deadline)
        return await self._turn(time.monotonic() + self._pool.settings.limits.queue_wait)

    def set_pausable(self, pausable: bool) -> None:
        if self._ticket and self._ticket.pausable != pausable:
            self._ticket.pausable = pausable
            if self.has_rivals:
                self._pool.decide()

    def fail(self, error: Unavailable) -> None:
        """End the wait for a slot, if it is waiting."""
        if self._granted and not self._granted.done():
            self._granted.set_exception(error)

    def _requeue(self, width: int) -> None:
        assert self._ticket
        self._pool.scheduler.requeue(self.model.place, self._ticket, width, time.monotonic())

    def _notify(self) -> None:
        if self._granted and not self._granted.done():
            self._granted.set_result(None)
        elif self.on_pause_request:
            self.on_pause_request()

    async def _turn(self, deadline: float | None) -> Instance:
        supervisor = self.model.supervisor
        while True:
            if supervisor.state is State.FAILED and self.model.place.is_staying:
                raise supervisor.failure()
            self._granted = asyncio.get_running_loop().create_future()
            self._pool.decide()
            if not self._granted.done():
                async with self._until(deadline):
                    await self._granted
            self._granted.result()
            if supervisor.instance and supervisor.state is State.READY:
                if supervisor.instance.is_alive:
                    return supervisor.instance
                await asyncio.sleep(0)  # The supervisor has yet to see that it died.
            assert self._ticket
            self._requeue(self._ticket.width)  # The engine died since the grant.

    @asynccontextmanager
    async def _until(self, deadline: float | None) -> AsyncIterator[None]:
        try:
            async with asyncio.timeout(deadline and deadline - time.monotonic()):
                yield
        except TimeoutError:
            state = self.model.supervisor.state
            raise Unavailable(
                f"{self.model.name} is {'busy' if state is State.READY else state}, and the "
                "request has waited as long as `limits.queue_wait` or its client allows. Try "
                "again shortly.",
                code="queue_wait",
            ) from None
