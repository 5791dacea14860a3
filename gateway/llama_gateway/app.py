"""Builds the gateway's parts, joins them, and runs them until it is told to stop."""

import asyncio
import gc
import logging
import signal
import socket
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import uvicorn

from llama_gateway.api.calls import Calls
from llama_gateway.api.connections import guarded_protocol
from llama_gateway.api.guard import Guard
from llama_gateway.api.routes import build_routes
from llama_gateway.config.loading import ConfigSource
from llama_gateway.config.settings import Settings
from llama_gateway.config.values import Address
from llama_gateway.engine.preparation import check_flags
from llama_gateway.errors import ConfigError
from llama_gateway.serving.pool import Pool
from llama_gateway.serving.reloading import Reloader
from llama_gateway.telemetry.metrics import Metrics
from llama_gateway.threads import in_thread

log = logging.getLogger(__name__)


class _Server(uvicorn.Server):
    def __init__(self, config: uvicorn.Config) -> None:
        super().__init__(config)
        self.closing = asyncio.Event()

    async def main_loop(self) -> None:
        await self.closing.wait()  # uvicorn's wakes ten times a second, on the engine's cores.

    @contextmanager
    def capture_signals(self) -> Iterator[None]:
        yield  # uvicorn would close the port at once, and /ready must answer while draining.


def run_gateway(
    source: ConfigSource, settings: Settings, on_listening: Callable[[Address], None]
) -> None:
    with _listen(settings.listen) as listener:
        on_listening(Address(settings.listen.host, listener.getsockname()[1]))
        gc.freeze()  # Or each full collection would walk every imported module, in mid-stream.
        with asyncio.Runner(loop_factory=_new_loop) as runner:
            runner.run(_Gateway(source, settings).run(listener))


def _new_loop() -> asyncio.AbstractEventLoop:
    if sys.platform == "win32":
        return asyncio.new_event_loop()
    import uvloop

    return uvloop.new_event_loop()


def _listen(address: Address) -> socket.socket:
    family = socket.AF_INET6 if ":" in address.host else socket.AF_INET
    try:
        return socket.create_server(address, family=family, backlog=2048)
    except OSError as error:
        cause = (error.strerror or str(error)).partition(" (while")[0]
        raise ConfigError(
            f"Cannot listen on {address}: {cause}. Choose another address with --listen HOST:PORT."
        ) from None


class _Gateway:
    def __init__(self, source: ConfigSource, settings: Settings) -> None:
        self._pool = pool = Pool(settings, Metrics())
        self._calls = Calls(pool, build_routes(pool))
        self._reloader = Reloader(source, pool)
        self._stop, self._stop_now = asyncio.Event(), asyncio.Event()
        config = uvicorn.Config(
            Guard(self._calls, lambda: pool.settings),
            http=guarded_protocol(lambda: pool.settings.limits),
            ws="none",
            lifespan="off",
            log_config=None,
            access_log=False,
            server_header=False,
            proxy_headers=False,
            timeout_keep_alive=75,  # Longer than clients keep one, so that they close first.
            timeout_graceful_shutdown=1,
        )
        self._server = _Server(config)

    async def run(self, listener: socket.socket) -> None:
        self._handle_signals()
        serving = asyncio.create_task(self._server.serve([listener]))
        working = asyncio.create_task(self._work())
        stopping = asyncio.create_task(self._stop.wait())
        await asyncio.wait([serving, working, stopping], return_when=asyncio.FIRST_COMPLETED)
        working.cancel()
        stopping.cancel()
        await self._shut_down()
        self._server.closing.set()
        await serving
        if working.done() and not working.cancelled():
            working.result()

    async def _work(self) -> None:
        await in_thread(lambda: check_flags(self._pool.settings))
        self._pool.start()
        await self._pool.read_headers()
        await self._reloader.watch()

    async def _shut_down(self) -> None:
        self._pool.is_draining = True
        if self._stop.is_set():
            log.info("Stopping once running requests end. Press Ctrl-C again to stop at once.")

        async def gently() -> None:
            await self._calls.drain(self._pool.settings.shutdown_grace)
            await self._pool.close(save=True)

        racers = [asyncio.create_task(gently()), asyncio.create_task(self._stop_now.wait())]
        await asyncio.wait(racers, return_when=asyncio.FIRST_COMPLETED)
        for racer in racers:
            racer.cancel()
        await self._calls.drain(0)
        await self._pool.close(save=False)

    def _handle_signals(self) -> None:
        loop = asyncio.get_running_loop()

        def on_signal(number: int) -> None:
            # A SIGTERM may come twice by accident: from `make`, and from the group it is in.
            (
                self._stop_now if self._stop.is_set() and number == signal.SIGINT else self._stop
            ).set()

        if sys.platform == "win32":
            for number in (signal.SIGINT, signal.SIGBREAK):
                signal.signal(number, lambda n, _: loop.call_soon_threadsafe(on_signal, n))
        else:
            for number in (signal.SIGINT, signal.SIGTERM):
                loop.add_signal_handler(number, on_signal, number)
            loop.add_signal_handler(signal.SIGHUP, self._reloader.request)
