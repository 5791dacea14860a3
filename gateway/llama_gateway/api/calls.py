"""The routes that reach a model. They are plain ASGI, since every token passes through them."""

import asyncio
import logging
from collections.abc import Awaitable, Callable
from contextlib import suppress
from functools import partial
from typing import NamedTuple

from starlette.types import ASGIApp, Receive, Scope, Send

from llama_gateway.api.reply import HttpReply
from llama_gateway.config.settings import Limits
from llama_gateway.dialects import anthropic, openai, responses
from llama_gateway.dialects.base import Dialect
from llama_gateway.dialects.wire import parse_body
from llama_gateway.errors import ApiError, InvalidRequest
from llama_gateway.serving import retrieval
from llama_gateway.serving.call import Call
from llama_gateway.serving.pool import Pool, stopping
from llama_gateway.serving.queueing import PRIORITIES
from llama_gateway.serving.service import Service
from llama_gateway.telemetry.records import RequestRecord

log = logging.getLogger(__name__)


class _Route(NamedTuple):
    handle: Callable[[Call], Awaitable[None]]
    dialect: Dialect = openai.CHAT
    streams: bool = False


def _routes(service: Service) -> dict[str, _Route]:
    def generating(dialect: Dialect) -> _Route:
        return _Route(partial(service.generate, dialect=dialect), dialect, streams=True)

    either_way = {
        "/chat/completions": generating(openai.CHAT),
        "/completions": generating(openai.COMPLETIONS),
        "/responses": generating(responses.RESPONSES),
        "/embeddings": _Route(partial(service.retrieve, route=retrieval.EMBEDDINGS)),
        "/rerank": _Route(partial(service.retrieve, route=retrieval.RERANK)),
    }
    return {
        **either_way,
        **{f"/v1{path}": route for path, route in either_way.items()},
        "/v1/messages": generating(anthropic.MESSAGES),
        "/v1/messages/count_tokens": _Route(service.count_tokens, anthropic.MESSAGES),
        "/completion": generating(openai.NATIVE),
        "/infill": generating(openai.INFILL),
        "/tokenize": _Route(partial(service.use_tokenizer, path="/tokenize")),
        "/detokenize": _Route(partial(service.use_tokenizer, path="/detokenize")),
        "/apply-template": _Route(service.apply_template),
        "/admin/explain": _Route(service.explain),
    }


class Calls:
    """Answers its own routes, and hands all others to `fallback`."""

    def __init__(self, pool: Pool, fallback: ASGIApp) -> None:
        self._pool, self._fallback = pool, fallback
        self._routes = _routes(Service(pool))
        self._in_flight: set[asyncio.Task[object]] = set()
        self._aborted = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if not (route := self._routes.get(scope["path"])):
            return await self._fallback(scope, receive, send)
        task = asyncio.current_task()
        assert task
        record = RequestRecord(scope["request_id"], scope["path"])
        reply = HttpReply(send, record)
        self._in_flight.add(task)
        try:
            await self._answer(route, scope, receive, record, reply)
        except ApiError as error:
            await reply.fail(error, route.dialect)
        except asyncio.CancelledError:
            task.uncancel()
            if self._aborted:
                await reply.fail(stopping(), route.dialect)
        except Exception:
            log.exception("%s met a fault in the gateway", record.id)
            problem = "The gateway failed. Its log has the details, under this X-Request-Id."
            await reply.fail(ApiError(problem), route.dialect)
        finally:
            reply.close()
            self._in_flight.discard(task)
            record.duration = record.elapsed()
            if scope["path"] != "/admin/explain":
                # Not now: the reply's last bytes leave when this step of the loop ends.
                task.get_loop().call_soon(self._pool.metrics.record, record)
        return None

    async def drain(self, grace: float) -> None:
        """Let the requests in flight end, and after `grace` seconds end them with an error."""
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=grace)
        self._aborted = True
        for task in self._in_flight:
            task.cancel()
        if self._in_flight:
            await asyncio.wait(self._in_flight, timeout=1)

    async def _answer(
        self, route: _Route, scope: Scope, receive: Receive, record: RequestRecord, reply: HttpReply
    ) -> None:
        if scope["method"] != "POST":
            raise InvalidRequest("This route takes POST.", status=405, code="method_not_allowed")
        limits, headers = self._pool.settings.limits, scope["header_map"]
        raw = await _read_body(receive, headers, limits)
        request, repairs = parse_body(raw, limits.json_depth)
        record.adjustments = dict.fromkeys(repairs, "The body was not clean UTF-8 JSON.")
        call = Call(request, len(raw), _priority(headers), _patience(headers), record, reply)
        del raw
        if route.streams and request.get("stream") is True:
            reply.expect_stream()
        watcher = asyncio.create_task(_cancel_on_disconnect(receive, asyncio.current_task(), reply))
        try:
            await route.handle(call)
        finally:
            watcher.cancel()


async def _cancel_on_disconnect(
    receive: Receive, task: asyncio.Task[object] | None, reply: HttpReply
) -> None:
    await receive()  # With the body read, only the connection's end is left to receive.
    if task and not reply.is_complete:
        task.cancel()


async def _read_body(receive: Receive, headers: dict[bytes, bytes], limits: Limits) -> bytes:
    declared = headers.get(b"content-length", b"")
    pieces, size = [], 0
    try:
        async with asyncio.timeout(limits.request_time):
            while max(size, int(declared) if declared.isdigit() else 0) <= limits.body:
                message = await receive()
                if message["type"] == "http.disconnect":
                    raise asyncio.CancelledError
                pieces.append(message.get("body", b""))
                size += len(pieces[-1])
                if not message.get("more_body") and size <= limits.body:
                    return b"".join(pieces)
    except TimeoutError:
        problem = f"The body took over {limits.request_time:g} s to arrive (`limits.request_time`)."
        raise InvalidRequest(problem, status=408, code="request_too_slow") from None
    problem = f"The body is over {limits.body} bytes (`limits.body`). Send less, or raise that."
    raise InvalidRequest(problem, status=413, code="body_too_large")


def _priority(headers: dict[bytes, bytes]) -> str | None:
    priority = headers.get(b"x-priority", b"").decode("latin-1").strip().lower()
    if priority and priority not in PRIORITIES:
        raise InvalidRequest("X-Priority must be high, normal or low.", param="X-Priority")
    return priority or None


def _patience(headers: dict[bytes, bytes]) -> float | None:
    """Just short of the client's time-out, after which Hermes would turn to a cloud model."""
    with suppress(ValueError):
        if (timeout := float(headers.get(b"x-stainless-read-timeout", 0))) > 0:
            return timeout - min(timeout / 5, 2)
    return None
