"""One run of llama-server, from spawn to exit. Every way of failing ends in its exit."""

import asyncio
import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from llama_gateway.engine import proof
from llama_gateway.engine.binary import child_environment
from llama_gateway.engine.endpoint import Endpoint
from llama_gateway.engine.failures import Cause, Failure, diagnose, last_lines, recognise
from llama_gateway.engine.link import Link
from llama_gateway.engine.plan import Plan
from llama_gateway.engine.process import ChildProcess
from llama_gateway.errors import EngineLost, EngineRefusal, SetupError

_LONGEST_LOAD = 3600
_STOP_GRACE = 5
_BUSY_SHARE = 0.1
# A hung GPU can spin a core, so being busy excuses silence for only this many time-outs.
_BUSY_PATIENCE = 10


class Instance:
    def __init__(
        self, plan: Plan, folder: Path, log: deque[str], extra_flags: Sequence[str] = ()
    ) -> None:
        self.plan = plan
        self.stall_timeout = plan.model.stall_timeout
        self.context = plan.context
        self.continuations: frozenset[proof.Continuation] = frozenset()
        self.images_in_flight = 0
        self.unstreamed_in_flight = 0
        self.has_served = False
        self.exact_matches: dict[str, None] = {}
        """Prompts that the engine's cache may hold with nothing after them, oldest first."""
        self.last_reply_length = 0
        """The tokens that the last run left in that cache, if it ran to its end."""
        self._log = log
        self._evidence: deque[str] = deque(maxlen=200)
        self._verdict: Failure | None = None
        self._loading = True
        try:
            endpoint = Endpoint.create()
            self.argv = [*plan.argv, *extra_flags, *endpoint.flags]
            env = child_environment(plan.model.env | endpoint.variables)
            self.process = ChildProcess(self.argv, env, folder, endpoint.folder, self._on_line)
        except (OSError, ValueError) as error:
            raise SetupError(f"Cannot start {plan.binary.path}: {error}") from None
        self.link = Link(endpoint)
        self._watch = asyncio.create_task(self._watch_progress())

    @property
    def is_alive(self) -> bool:
        return not self._verdict and not self.process.exit_code.done()

    async def prove(self) -> Failure | None:
        """Wait for the load, and make the model generate. Gives the failure, if there is one."""
        try:
            await self._wait_until_loaded()
            props = await self.link.ask("/props")
            served = props.get("default_generation_settings", {}).get("n_ctx")
            self.context = min(self.context, served or self.context)
            await proof.prove_text(self.link, self.plan)
            if self.plan.profile.projector and props.get("modalities", {}).get("vision"):
                self.images_in_flight += 1
                await proof.prove_vision(self.link, self.context)
                self.images_in_flight -= 1
            if self.plan.model.kind == "chat":
                self.continuations = await proof.find_continuations(self.link)
        except EngineRefusal as refusal:
            if not await self.check_for_broken_backend():
                self._end(Failure(Cause.CANNOT_START, f"It loaded, but cannot answer: {refusal}."))
        except EngineLost:
            pass
        else:
            self._evidence.clear()  # A load that succeeds may still have logged failed allocations.
            return None
        return replace(await self.lost(), last_lines=last_lines(self._evidence.copy()))

    async def check_for_broken_backend(self) -> bool:
        """After an error from the engine: some backends stay up when out of memory."""
        await asyncio.wait([self.process.exit_code], timeout=0.1)  # Lets its log catch up.
        failure = recognise(self._evidence.copy())
        if failure and failure.cause is Cause.OUT_OF_VRAM:
            self._end(failure)
        return not self.is_alive

    async def lost(self) -> Failure:
        """After a broken connection: why. A child that lives on must show that it is well."""
        await asyncio.wait([self.process.exit_code], timeout=1)
        if self.is_alive and await self.link.health(timeout=_STOP_GRACE) == 200:
            return Failure(Cause.CRASH, "llama-server dropped the connection.")
        await asyncio.wait([self.process.exit_code], timeout=1)
        self._end(Failure(Cause.STALL, "llama-server stopped answering."))
        return await self.ended()

    async def ended(self) -> Failure:
        code = await asyncio.shield(self.process.exit_code)
        if not self._verdict:
            on_image = bool(self.plan.draft and self.images_in_flight)
            self._verdict = diagnose(code, self._evidence.copy(), drafting_on_image=on_image)
        return self._verdict

    async def stop(self) -> None:
        self._watch.cancel()
        self.link.drop_connections()  # While a client is connected, the engine ignores SIGTERM.
        await self.process.stop(_STOP_GRACE)

    def _on_line(self, line: str) -> None:
        self._log.append(line)
        self._evidence.append(line)

    def _end(self, failure: Failure) -> None:
        if self.is_alive:
            self._verdict = failure
            self.process.kill()

    async def _wait_until_loaded(self) -> None:
        started = time.monotonic()
        while await self.link.health(timeout=2) != 200:
            waited = time.monotonic() - started
            if waited > _LONGEST_LOAD:
                self._end(Failure(Cause.STALL, "llama-server was still loading after an hour."))
            await asyncio.wait([self.process.exit_code], timeout=min(0.01 + waited / 20, 0.25))
            if not self.is_alive:
                raise EngineLost
        self._loading = False

    async def _watch_progress(self) -> None:
        tokens, unseen = self.link.token_waits, self.link.unseen_waits
        progress, cpu, checked = 0, 0.0, time.monotonic()
        silent = unhealthy = excused = 0.0
        while self.is_alive:
            interval = min(self.stall_timeout / 4, 5)
            await asyncio.sleep(interval)
            answers = await self.link.health(timeout=interval) is not None
            # Capped, so that a laptop's sleep does not count against the engine.
            elapsed, checked = min(time.monotonic() - checked, 2 * interval), time.monotonic()
            if (answered := tokens.answered + unseen.answered) != progress:
                progress, silent, unhealthy, excused = answered, 0, 0, 0
                continue
            if self._loading or unseen.open:
                before, cpu = cpu, self.process.cpu_seconds()
                is_busy = cpu - before > _BUSY_SHARE * elapsed
                if is_busy and (self._loading or excused < _BUSY_PATIENCE * self.stall_timeout):
                    excused += elapsed
                    continue
            # Silence adds up across requests, since each client may give up before the time-out.
            silent += elapsed if tokens.open or unseen.open else 0
            unhealthy = 0 if answers else unhealthy + elapsed
            if max(silent, unhealthy) >= self.stall_timeout:
                summary = f"llama-server made no progress for {self.stall_timeout:g} s."
                self._end(Failure(Cause.STALL, summary))
