"""Keeps one model's engine running. One loop owns its state."""

import asyncio
import logging
import time
from collections import deque
from contextlib import suppress
from enum import StrEnum
from functools import partial
from typing import Protocol

from llama_gateway.catalog.header import Header
from llama_gateway.catalog.profile import Profile, resolve_profile
from llama_gateway.config.settings import ModelSettings, Settings
from llama_gateway.engine.advice import blockers, slow_cpu_warning, warnings
from llama_gateway.engine.architectures import explain_failed_start
from llama_gateway.engine.failures import Cause, Failure
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.learned import Learned
from llama_gateway.engine.plan import Plan, served_context
from llama_gateway.engine.preparation import Facts, gather_facts
from llama_gateway.engine.recovery import next_attempt
from llama_gateway.errors import EngineLost, GatewayError, Unavailable
from llama_gateway.state import write_record
from llama_gateway.threads import in_thread

_LOG_LINES = 1000
_STEADY_AFTER = 60
_INTERRUPTED_STARTS = 3
_RESTART_DELAYS = (0.1, 0.5, 1, 2, 4, 8, 15)
_RETRY_DELAYS = (5, 10, 20, 40, 80, 160, 300)
_OUT_OF_OPTIONS = (
    " No setting that the gateway may change helps. Close other programs that hold memory, or "
    "take a smaller quant."
)
log = logging.getLogger(__name__)


class State(StrEnum):
    STOPPED = "stopped"
    STARTING = "starting"
    READY = "ready"
    STOPPING = "stopping"
    BACKOFF = "backoff"
    FAILED = "failed"


class Warmth(Protocol):
    """What carries conversations from one run of the engine to the next."""

    def launch_flags(self, plan: Plan) -> list[str]: ...
    async def restore(self, instance: Instance) -> None: ...
    async def save(self, instance: Instance) -> None: ...


class Listener(Protocol):
    def state_changed(self, supervisor: "Supervisor") -> None: ...
    def restarted(self, supervisor: "Supervisor", cause: Cause) -> None: ...


class Supervisor:
    def __init__(self, name: str, settings: Settings, warmth: Warmth, listener: Listener) -> None:
        self.name = name
        self.settings = settings
        self.state = State.STOPPED
        self.has_generated = False
        self.restarts = 0
        self.last_error: str | None = None
        self.plan: Plan | None = None
        self.instance: Instance | None = None
        self.known_profile: Profile | None = None
        self.log: deque[str] = deque(maxlen=_LOG_LINES)
        self._header: Header | None = None
        self._warmth = warmth
        self._listener = listener
        self._resolving: asyncio.Task[Profile] | None = None
        self._loop: asyncio.Task[None] | None = None
        self._retry_now = asyncio.Event()
        self._learned: dict[object, Learned] = {}
        self._failures_in_a_row = 0

    @property
    def model(self) -> ModelSettings:
        return self.settings.models[self.name]

    @property
    def context(self) -> int:
        """Per slot: what is really served, or until that is known, what will be asked for."""
        if launch := self.instance or self.plan:
            return launch.context
        return served_context(self.model, self._header)

    def failure(self) -> Unavailable:
        return Unavailable(f"{self.name} cannot start. {self.last_error}", code="model_failed")

    def update(self, settings: Settings) -> None:
        """Take new settings that leave the command line as it is."""
        self.settings = settings
        if self.instance:
            self.instance.stall_timeout = self.model.stall_timeout

    async def read_header(self) -> None:
        """If the file is here already, so that the context is known before the first load."""
        look = partial(resolve_profile, self.model, self.settings.folder, download=False)
        if not self._header and not self._loop:
            with suppress(GatewayError):  # It is reported when the model is first asked for.
                self._header = (await in_thread(look)).header or self._header

    async def profile(self) -> Profile:
        """The model's profile, downloading its files first if need be."""
        if self.known_profile:
            return self.known_profile
        if not self._resolving or self._resolving.done():
            self._resolving = asyncio.create_task(self._resolve())
            self._resolving.add_done_callback(lambda task: task.cancelled() or task.exception())
        return await asyncio.shield(self._resolving)

    def start(self) -> None:
        if not self._loop:
            self._failures_in_a_row = 0
            self._loop = asyncio.create_task(self._run())

    def retry(self) -> None:
        """Cut short the wait of a model that has failed."""
        if self._loop and self.state is State.FAILED:
            self._retry_now.set()
            self._enter(State.STARTING)

    async def stop(self, *, save: bool = True) -> None:
        if not (loop := self._loop):
            return
        instance = self.instance if self.state is State.READY else None
        self._enter(State.STOPPING)
        try:
            if instance and save:
                await self._warmth.save(instance)
        finally:
            if not loop.cancelling():
                loop.cancel()
            await asyncio.wait([loop])
            self._loop = None
            self._enter(State.STOPPED)

    async def _resolve(self) -> Profile:
        model, folder = self.model, self.settings.folder
        if not self._loop:
            self._enter(State.STARTING)
        try:
            profile = await in_thread(lambda: resolve_profile(model, folder, download=True))
        except GatewayError as error:
            problem = f"{self.settings.locate('models', self.name, 'model')}: {error}"
            if not self._loop:
                self._fail(problem)
            raise type(error)(problem) from None
        self.known_profile, self._header = profile, profile.header
        if not self._loop:
            self._enter(State.STOPPED)
        self.retry()
        return profile

    async def _run(self) -> None:
        while self.state is not State.STOPPING:
            self._enter(State.STARTING)
            self._retry_now.clear()
            try:
                delay = await self._launch_and_serve()
            except GatewayError as error:
                delay = self._give_up(str(error))
            except Exception as error:
                log.exception("%s: the supervisor met an error of its own", self.name)
                delay = self._give_up(f"Internal error: {error!r}")
            with suppress(TimeoutError):
                async with asyncio.timeout(delay):
                    await self._retry_now.wait()

    async def _launch_and_serve(self) -> float:
        """Run the engine until it fails. Gives the seconds to wait before the next launch."""
        if self.known_profile and not self.known_profile.is_current():
            self.known_profile = None
        profile = await self.profile()
        facts = await in_thread(lambda: gather_facts(self.settings, self.model, profile))
        learned = self._learned.pop(facts.learned_file, None) or facts.remembered()
        plan = facts.plan(learned)
        self._announce(plan)
        flags = self._warmth.launch_flags(plan)
        instance = self.instance = Instance(plan, self.settings.folder, self.log, flags)
        instance.stall_timeout = self.model.stall_timeout
        try:
            failure = await self._bring_up(instance)
            if was_ready := failure is None:
                if learned.steps:
                    write_record(facts.learned_file, learned)
                failure = await self._serve(instance)
        finally:
            await instance.stop()
            self.instance = None
        assert failure
        return self._recover(failure, facts, learned, was_ready)

    async def _bring_up(self, instance: Instance) -> Failure | None:
        started = time.monotonic()
        if failure := await instance.prove():
            return await explain_failed_start(failure, instance.plan)
        try:
            await self._warmth.restore(instance)
        except EngineLost:
            await instance.lost()
            return Failure(Cause.KILLED, "llama-server ended while restoring the warm cache.")
        if not self.has_generated and (slow := slow_cpu_warning(instance.plan, self.log.copy())):
            log.warning("%s: %s", self.name, slow)
        log.info("%s is ready after %.1f s.", self.name, time.monotonic() - started)
        return None

    async def _serve(self, instance: Instance) -> Failure:
        since = time.monotonic()
        self.has_generated = True
        self._enter(State.READY)
        failure = await instance.ended()
        if self.state is State.READY:
            self._enter(State.BACKOFF)
        if instance.has_served or time.monotonic() - since > _STEADY_AFTER:
            self._failures_in_a_row = 0
        return failure

    def _recover(self, failure: Failure, facts: Facts, learned: Learned, was_ready: bool) -> float:
        if self.state is State.STOPPING:
            return 0
        assert self.plan
        self.last_error = str(failure)
        if better := next_attempt(failure, self.plan, learned):
            self._learned = {facts.learned_file: better}
            delay, remedy = 0.0, better.steps[-1]
        elif was_ready or (
            failure.cause in (Cause.KILLED, Cause.STALL)
            and self._failures_in_a_row < _INTERRUPTED_STARTS
        ):
            self._learned = {facts.learned_file: learned}
            delay, remedy = self._next_delay(_RESTART_DELAYS), failure.summary
        else:
            if failure.cause in (Cause.OUT_OF_VRAM, Cause.OUT_OF_RAM):
                failure = Failure(
                    failure.cause, failure.summary + _OUT_OF_OPTIONS, failure.last_lines
                )
            return self._give_up(str(failure))
        log.warning("%s: %s Restarting.", self.name, remedy)
        self.restarts += 1
        self._listener.restarted(self, failure.cause)
        self._enter(State.BACKOFF)
        return delay

    def _give_up(self, problem: str) -> float:
        self._fail(problem)
        delay = self._next_delay(_RETRY_DELAYS)
        log.info("%s will be tried again in %g s.", self.name, delay)
        return delay

    def _fail(self, problem: str) -> None:
        log.error("%s cannot start. %s", self.name, problem)
        self.last_error = problem
        self.has_generated = False
        self._enter(State.FAILED)

    def _next_delay(self, delays: tuple[float, ...]) -> float:
        self._failures_in_a_row += 1
        return delays[min(self._failures_in_a_row, len(delays)) - 1]

    def _announce(self, plan: Plan) -> None:
        said = (*self.plan.notes, *blockers(self.plan), *warnings(self.plan)) if self.plan else ()
        self.plan = plan
        for level, lines in (
            (logging.INFO, plan.notes),
            (logging.WARNING, [*blockers(plan), *warnings(plan)]),
        ):
            for line in lines:
                if line not in said:
                    log.log(level, "%s: %s", self.name, line)

    def _enter(self, state: State) -> None:
        if state is not self.state:
            self.state = state
            self._listener.state_changed(self)
