"""What the gateway asks of one child. Only this module knows the transport."""

import asyncio
from typing import Any, Self
from weakref import WeakSet

import orjson

from llama_gateway.dialects.wire import EventParser, Json
from llama_gateway.engine.endpoint import Endpoint
from llama_gateway.engine.exchange import Exchange
from llama_gateway.errors import EngineLost, EngineRefusal

_QUICK_CALLS = 8


class Waits:
    """A `with` block around each wait on the engine's work, counted for the stall watch."""

    def __init__(self) -> None:
        self.open = 0
        self.answered = 0

    def __enter__(self) -> None:
        self.open += 1

    def __exit__(self, failure: object, *_: object) -> None:
        self.open -= 1
        self.answered += failure is None


class EventStream:
    """Leaving the `with` block cancels the generation, if it is still going on."""

    def __init__(self, exchange: Exchange, link: "Link") -> None:
        self._exchange, self._link = exchange, link
        self._parser = EventParser()
        self._waits = link.unseen_waits

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def was_closed(self) -> bool:
        return self._exchange.was_closed

    def close(self) -> None:
        self._exchange.close()

    async def read(self) -> list[Json]:
        """The events that have arrived, or none at the stream's end."""
        while not self._parser.done:
            with self._waits:
                data = await self._exchange.read()
            if not data:
                break
            if events := self._parser.feed(data):
                if "prompt_progress" not in events[-1]:
                    self._waits = self._link.token_waits
                return events
        return []


class Link:
    def __init__(self, endpoint: Endpoint) -> None:
        self.token_waits = Waits()
        self.unseen_waits = Waits()
        """For work that shows no tokens: a prefill, or an unstreamed call."""
        self._endpoint = endpoint
        self._exchanges: WeakSet[Exchange] = WeakSet()
        self._quick_calls = asyncio.Semaphore(_QUICK_CALLS)

    def drop_connections(self) -> None:
        for exchange in list(self._exchanges):
            exchange.drop()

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
        return await (await self._send(path, body)).read_all()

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
        with self.unseen_waits:
            return orjson.loads(await self.fetch(path, body))

    async def stream(self, path: str, body: Json) -> EventStream:
        with self.unseen_waits:
            return EventStream(await self._send(path, body), self)

    async def _send(self, path: str, body: Json | None) -> Exchange:
        self._exchanges.add(exchange := Exchange())
        await exchange.begin(self._endpoint, path, None if body is None else orjson.dumps(body))
        if exchange.status == 200:
            return exchange
        text = await exchange.read_all()
        try:
            error = orjson.loads(text)["error"]
        except (ValueError, KeyError, TypeError):
            error = text.decode(errors="replace")
        raise EngineRefusal(exchange.status, error)
