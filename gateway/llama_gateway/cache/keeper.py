"""One model's warm cache, from each launch of its engine to its end."""

import asyncio
import logging
import secrets
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from functools import partial

from llama_gateway.cache import policy, version_1
from llama_gateway.cache.conversations import Conversations, Run
from llama_gateway.cache.saving import Saving
from llama_gateway.cache.seat import Outcome, Seat
from llama_gateway.cache.shelf import Owner, Shelf
from llama_gateway.cache.slots import Slots
from llama_gateway.cache.states import LiveState
from llama_gateway.cache.store import Store
from llama_gateway.config.model_config import ModelConfig
from llama_gateway.config.settings import Settings
from llama_gateway.dialects.base import Form
from llama_gateway.engine.host import Host
from llama_gateway.engine.instance import Instance
from llama_gateway.errors import EngineLost, GatewayError
from llama_gateway.launch.plan import Plan
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.tasks import Background, Changes, helper, now, surviving
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.telemetry.records import CacheReason, Phase, RequestRecord

# Long enough for an agent's next request to come first, and short enough to end within 2 s.
_QUIET = 0.4
_LONG_QUIET = 300
_STOPPING_TIME = 45
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Surroundings:
    """What all models' caches share."""

    store: Store
    host: Host
    background: Background
    metrics: Metrics
    conversations: Conversations
    is_urgent_waiting: Callable[[], bool]


class WarmCache:
    def __init__(self, config: ModelConfig, around: Surroundings) -> None:
        self._config, self._around, self._name = config, around, config.name
        self._enabled = config.keys.warm_cache and config.keys.kind == "chat"
        self._running: tuple[Slots, Shelf] | None = None
        self._run: Run | None = None
        self._releases = Changes()
        self._complaints: set[str] = set()

    def follow(self, settings: Settings) -> None:
        """Before a reload takes effect. Switching it off holds for a retired model too."""
        if not (keys := settings.models.get(self._name)):
            return
        if self._enabled and not keys.warm_cache:
            forget = partial(self._forget, self._config.settings)
            self._around.background.spawn(forget, "Clearing the warm cache")
        self._enabled = keys.warm_cache and self._config.keys.kind == "chat"

    def launch_flags(self, plan: Plan) -> list[str]:
        folder = self._around.store.folder
        if not self._enabled or not plan.binary.has("--slot-save-path"):
            return []
        try:
            folder.mkdir(parents=True, exist_ok=True, mode=0o700)
        except OSError as error:
            self._complain(f"{folder}: {error.strerror}")
            return []
        return ["--slot-save-path", str(folder)]

    @asynccontextmanager
    async def serving(self, instance: Instance) -> AsyncIterator[None]:
        """While the engine is ready. Afterwards it saves what it can, unless the engine failed."""
        around, name = self._around, self._name
        slots = Slots(instance, partial(around.metrics.count_prefetched, name))
        owner = Owner(
            name,
            around.store,
            around.host,
            around.background,
            is_enabled=lambda: self._enabled,
            on_written=partial(around.metrics.count_written, name),
            complain=self._complain,
        )
        shelf = Shelf(slots, owner, self._config.settings.folder)
        with surviving("Opening the warm cache"), suppress(OSError):
            await shelf.open()
        self._running = slots, shelf
        self._run = Run(
            secrets.token_hex(4), shelf.key, instance.plan.profile.traits, shelf.is_open
        )
        with helper(partial(self._save_when_quiet, slots, shelf), "Saving the warm cache"):
            yield
            with surviving("Saving the warm cache"), suppress(EngineLost):
                await self._save_all(slots, shelf)
        if not instance.failure:
            around.conversations.settle(self._run.name)

    def judge(self, record: RequestRecord, shaped: Shaped, session: str) -> None:
        """After a request has ended: why it did or did not find its state."""
        tokens = record.tokens
        if not (self._running and self._run and tokens["prompt"]):
            return
        record.seconds_saved = tokens["cached"] / self._running[1].speeds.read
        if shaped.form is Form.CHAT:
            self._around.conversations.judge(record, shaped, session, self._run)
        else:  # It has no turns to compare.
            is_hit = 2 * tokens["cached"] > tokens["prompt"]
            record.cache_reason = CacheReason.HIT if is_hit else CacheReason.NEW
            record.cache_detail = f"{tokens['cached']:,} tokens of a raw prompt were known already"

    @asynccontextmanager
    async def seat(
        self,
        instance: Instance,
        shaped: Shaped,
        outcome: Callable[[], Outcome],
        record: RequestRecord,
        *,
        is_urgent: bool,
        is_streamed: bool,
    ) -> AsyncIterator[Seat]:
        """For a request that has been given a slot of the running engine."""
        if not self._running or self._running[0].instance is not instance or instance.failure:
            raise EngineLost(reached=False)
        slots, shelf = self._running
        seat, is_taken = Seat(slots, shelf, shaped, is_urgent=is_urgent), False
        try:
            record.enter(Phase.RESTORING)
            await seat.take(is_streamed=is_streamed)
            record.enter(Phase.READING)
            is_taken = True
            yield seat
        finally:
            result = outcome() if is_taken else Outcome(None, 0)
            record.state_found = record.state_found or seat.found_tokens
            await seat.leave(result)
            self._releases.announce()
            progress = result.progress or {}
            if (read := progress.get("processed", 0) - progress.get("cache", 0)) >= 128:
                shelf.measured("read", read, progress["time_ms"] / 1000)

    async def _save_when_quiet(self, slots: Slots, shelf: Shelf) -> None:
        saving = Saving(slots, shelf)

        def is_worth_keeping(state: LiveState, unsaved: int) -> bool:
            is_large = state.is_continued or state.tokens >= policy.SMALL
            return is_large and policy.is_worth_keeping(state, unsaved, shelf.speeds)

        while not slots.instance.failure:
            if (quiet := slots.quiet_for(now())) < _QUIET:
                await asyncio.sleep(max(_QUIET - quiet, 0.05))
                continue
            is_wanted = policy.is_due if quiet < _LONG_QUIET else is_worth_keeping
            async with slots.turn():
                is_free = slots.free and not slots.unplaced
                due = saving.candidates(is_wanted) if is_free else []
                if due and not slots.is_wanted:
                    with suppress(EngineLost):
                        await saving.save(due[0])
            if not due:
                with suppress(TimeoutError):
                    async with asyncio.timeout(
                        _LONG_QUIET - quiet if quiet < _LONG_QUIET else None
                    ):
                        await self._releases.next()

    async def _save_all(self, slots: Slots, shelf: Shelf) -> None:
        saving = Saving(slots, shelf)
        try:
            async with asyncio.timeout(_STOPPING_TIME), slots.turn():
                is_wanted = partial(policy.is_worth_keeping, speeds=shelf.speeds)
                # Fetching a state changes others' places, so each is chosen anew.
                while not slots.instance.failure:
                    if not (slots.free and (due := saving.candidates(is_wanted))):
                        break
                    await saving.save(due[0])
                    if self._around.is_urgent_waiting():
                        break  # It waits for the one that is worth most, and no other.
                for state in slots.holdings.states:
                    state.shaped = None
                if not self._around.is_urgent_waiting():
                    await shelf.committed()
        except TimeoutError:
            self._complain(f"saving took more than {_STOPPING_TIME} s")

    async def _forget(self, settings: Settings) -> None:
        """A file of the first format tells its model only through the launch that wrote it."""
        host, keys, old_key = self._around.host, settings.models[self._name], None
        with suppress(GatewayError):
            profile = await host.read_profile(keys, settings.folder, download=False)
            facts = await host.gather_facts(settings, keys, profile)
            old_key = version_1.old_key(self._name, facts.plan(facts.remembered()))
        await host.offload(partial(self._around.store.remove_model, self._name, old_key))

    def _complain(self, reason: str) -> None:
        if reason not in self._complaints and len(self._complaints) < 10:
            self._complaints.add(reason)
            log.warning("%s: the warm cache cannot be saved: %s", self._name, reason)
