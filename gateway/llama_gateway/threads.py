"""Blocking work that must not delay the gateway's exit."""

import asyncio
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

Result = TypeVar("Result")


async def in_thread(work: Callable[[], Result]) -> Result:
    """Runs blocking work in a thread that does not delay the gateway's exit.

    The threads of `asyncio.to_thread` would hold Ctrl-C until a download ended.
    """
    return await asyncio.wrap_future(start_thread(work))


def start_thread(work: Callable[[], Result]) -> Future[Result]:
    """Starts such a thread. It runs to its end, even if nobody waits for it any longer."""
    future: Future[Result] = Future()
    future.set_running_or_notify_cancel()

    def run() -> None:
        try:
            future.set_result(work())
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return future
