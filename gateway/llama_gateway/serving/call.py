"""A request as the serving layer sees it, free of HTTP."""

from dataclasses import dataclass
from typing import Protocol

from llama_gateway.dialects.base import Writer
from llama_gateway.dialects.wire import Json
from llama_gateway.telemetry.records import RequestRecord


class Reply(Protocol):
    """The way back to the client."""

    async def send_json(self, payload: object) -> None: ...

    def begin(self, writer: Writer, *, streamed: bool) -> None:
        """Chunks will follow. Unstreamed, beginning again drops those that were put."""

    async def put(self, chunks: list[Json]) -> None: ...

    async def finish(self) -> None: ...


@dataclass(frozen=True)
class Call:
    request: Json
    size: int
    priority: str | None
    patience: float | None
    """Seconds that the client will wait, if it said."""
    record: RequestRecord
    reply: Reply
