"""Owners for tasks. A side task's failure is logged and survived, and none outlives its owner."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator
from contextlib import asynccontextmanager, contextmanager

Work = Callable[[], Awaitable[object]]
log = logging.getLogger(__name__)


@contextmanager
def surviving(what: str, but: type[Exception] | tuple[()] = ()) -> Iterator[None]:
    try:
        yield
    except but:
        raise
    except Exception:
        log.exception("%s met a fault in the gateway", what)


async def _survive(work: Work, what: str) -> None:
    with surviving(what):
        await work()


@contextmanager
def helper(work: Work, what: str) -> Iterator[None]:
    """Runs `work` beside the block. Unlike a task group, it leaves the block's errors unwrapped."""
    task = asyncio.create_task(_survive(work, what), name=what)
    try:
        yield
    finally:
        task.cancel()


class Background:
    """Long-lived tasks, which are cancelled and awaited when `running` ends."""

    def __init__(self) -> None:
        self._group = asyncio.TaskGroup()
        self._tasks: set[asyncio.Task[None]] = set()

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._group:
            yield
            for task in self._tasks:
                task.cancel()

    def spawn(self, work: Work, what: str) -> asyncio.Task[None]:
        task = self._group.create_task(_survive(work, what), name=what)
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)
        return task


class Changes:
    """Wakes those who wait for their owner's state to change."""

    def __init__(self) -> None:
        self._event = asyncio.Event()

    def announce(self) -> None:
        self._event.set()
        self._event.clear()

    async def next(self) -> None:
        await self._event.wait()

    async def until(self, condition: Callable[[], object]) -> None:
        while not condition():
            await self.next()


def now() -> float:
    """The loop's clock, which its timers follow too."""
    return asyncio.get_running_loop().time()
