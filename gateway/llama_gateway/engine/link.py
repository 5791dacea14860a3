"""HTTP to one child. This is the only module that knows the transport.

It is aiohttp, because httpx's own transport costs three times the CPU for each relayed token.
"""

import asyncio
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

import aiohttp
import orjson

from llama_gateway.dialects.wire import EventParser, Json
from llama_gateway.engine.endpoint import Endpoint
from llama_gateway.errors import EngineLost, EngineRefusal

_QUICK_CALLS = 8


class Activity:
    """What the stall watch needs to know about the work in flight."""

    def __init__(self) -> None:
        self.waiting = 0
        """Callers that are blocked on the engine, and not on their own client."""
        self.unseen = 0
        """Those of them whose work shows no tokens: a prefill, or an unstreamed call."""
        self.progress = 0

    @contextmanager
    def wait(self, *, unseen: bool) -> Iterator[None]:
        self.waiting += 1
        self.unseen += unseen
        try:
            yield
            self.progress += 1
        finally:
            self.waiting -= 1
            self.unseen -= unseen


class EventStream:
    """Leaving the `with` block closes the connection, which is what cancels a generation."""

    def __init__(self, response: aiohttp.ClientResponse, activity: Activity) -> None:
        self._response = response
        self._activity = activity
        self._parser = EventParser()
        self._in_prefill = True
        self.was_closed = False

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """A read that is waiting ends too."""
        self.was_closed = True
        self._response.close()

    async def read(self) -> list[Json]:
        """The events that have arrived, or none at the stream's end."""
        while not self._parser.done and not self.was_closed:
            try:
                with self._activity.wait(unseen=self._in_prefill):
                    data = await self._response.content.readany()
            except (aiohttp.ClientError, OSError):
                if self.was_closed:
                    break
                raise EngineLost from None
            if not data or self.was_closed:
                break
            if events := self._parser.feed(data):
                self._in_prefill = "prompt_progress" in events[-1]
                return events
        return []


class Link:
    def __init__(self, endpoint: Endpoint) -> None:
        # The engine closes a connection after a stream, and an idle one holds one of its threads.
        connector = (
            aiohttp.UnixConnector(endpoint.socket_path, force_close=True, limit=0)
            if endpoint.socket_path
            else aiohttp.TCPConnector(force_close=True, limit=0)
        )
        key = {"Authorization": f"Bearer {endpoint.key}"} if endpoint.key else {}
        self._session = aiohttp.ClientSession(
            f"http://127.0.0.1:{endpoint.port or 80}",
            connector=connector,
            headers={"Content-Type": "application/json", **key},
            skip_auto_headers=["Accept-Encoding", "User-Agent"],
            cookie_jar=aiohttp.DummyCookieJar(),
            timeout=aiohttp.ClientTimeout(),
        )
        self._quick_calls = asyncio.Semaphore(_QUICK_CALLS)
        self.activity = Activity()

    async def close(self) -> None:
        await self._session.close()

    async def health(self, timeout: float) -> int | None:
        """The status of /health, or None if there is no answer."""
        try:
            async with asyncio.timeout(timeout):
                await self.fetch("/health")
        except EngineRefusal as refusal:
            return refusal.status
        except (EngineLost, TimeoutError):
            return None
        return 200

    async def fetch(self, path: str, body: Json | None = None) -> bytes:
        return await _read_all(await self._send(path, body))

    async def ask(self, path: str, body: Json | None = None) -> Any:
        """A call that needs no slot. A burst of them would starve /health of threads."""
        async with self._quick_calls:
            return orjson.loads(await self.fetch(path, body))

    async def render(self, request: Json) -> str:
        """The prompt that the chat template makes of a request."""
        return str((await self.ask("/apply-template", request))["prompt"])

    async def tokenize(self, text: str, *, as_prompt: bool = True) -> list[int]:
        answer = await self.ask("/tokenize", {"content": text, "add_special": as_prompt})
        return list(answer["tokens"])

    async def work(self, path: str, body: Json) -> Any:
        """A call that computes, and answers all at once."""
        with self.activity.wait(unseen=True):
            return orjson.loads(await self.fetch(path, body))

    async def stream(self, path: str, body: Json) -> EventStream:
        with self.activity.wait(unseen=True):
            return EventStream(await self._send(path, body), self.activity)

    async def _send(self, path: str, body: Json | None) -> aiohttp.ClientResponse:
        if self._session.closed:
            raise EngineLost(reached=False)
        method, data = ("GET", None) if body is None else ("POST", orjson.dumps(body))
        try:
            response = await self._session.request(method, path, data=data, allow_redirects=False)
        except (aiohttp.ClientError, OSError) as error:
            raise EngineLost(reached=not isinstance(error, aiohttp.ClientConnectorError)) from None
        if response.status == 200:
            return response
        text = await _read_all(response)
        try:
            raise EngineRefusal(response.status, orjson.loads(text)["error"])
        except (ValueError, KeyError, TypeError):
            raise EngineRefusal(response.status, text.decode(errors="replace")) from None


async def _read_all(response: aiohttp.ClientResponse) -> bytes:
    try:
        return await response.read()
    except (aiohttp.ClientError, OSError):
        raise EngineLost from None
    finally:
        response.close()
