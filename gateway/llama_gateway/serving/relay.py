"""Runs a job on a model's engine until it is done, through pauses and restarts."""

from abc import ABC, abstractmethod
from collections.abc import Awaitable, Callable
from typing import Any

from llama_gateway.dialects.errors import translate_refusal
from llama_gateway.engine.failures import Cause, Failure
from llama_gateway.engine.instance import Instance
from llama_gateway.errors import EngineFault, EngineLost, EngineRefusal
from llama_gateway.serving.lease import Lease
from llama_gateway.telemetry.records import RequestRecord

_MOST_BLAME = 10
# Two deaths end a request. Those that change the launch count for less: the next try may work.
_BLAME = {Cause.MTP: 2, Cause.OUT_OF_VRAM: 2, Cause.OUT_OF_RAM: 2}
_FULL_BLAME = 5


class Job(ABC):
    width = 0
    prompt_field = "input"
    has_images = False

    @abstractmethod
    async def attempt(self, instance: Instance) -> bool:
        """True when done, and False when paused."""

    def can_retry(self, instance: Instance) -> bool:
        return True


class Errand(Job):
    """A job whose answer comes all at once."""

    def __init__(self, run: Callable[[Instance], Awaitable[object]], width: int = 0) -> None:
        self._run = run
        self.width = width
        self.answer: Any = None

    async def attempt(self, instance: Instance) -> bool:
        self.answer = await self._run(instance)
        return True


async def relay(job: Job, lease: Lease, record: RequestRecord) -> None:
    instance = await lease.acquire(job.width)
    record.queue_wait = record.elapsed()
    blame = 0
    while (outcome := await _attempt(job, instance)) is not True:
        if outcome is False:
            instance = await lease.resume_later()
            continue
        failure, reached = outcome
        blame += _BLAME.get(failure.cause, _FULL_BLAME) if reached else 0
        if blame >= _MOST_BLAME or not job.can_retry(instance):
            what = (
                "twice on this request" if blame >= _MOST_BLAME else "where the reply cannot go on"
            )
            code = "engine_stalled" if failure.cause is Cause.STALL else "engine_crashed"
            raise EngineFault(f"The engine failed {what}. {failure.summary}", code=code)
        instance = await lease.retry_alone()
    instance.has_served = True


async def _attempt(job: Job, instance: Instance) -> bool | tuple[Failure, bool]:
    """The job's own outcome, or why the engine was lost and whether the job had reached it."""
    if not instance.is_alive:
        return await instance.ended(), False
    instance.images_in_flight += job.has_images
    try:
        return await job.attempt(instance)
    except EngineLost as lost:
        failure = await instance.lost()
        return failure, lost.reached or instance.is_alive
    except EngineRefusal as refusal:
        error = translate_refusal(refusal, instance.context, job.prompt_field)
        if isinstance(error, EngineFault) and await instance.check_for_broken_backend():
            return await instance.ended(), True
        raise error from None
    finally:
        instance.images_in_flight -= job.has_images
