"""What happens to a generation's chunks between its transcript and its client."""

from collections.abc import Awaitable

from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.call import Reply
from llama_gateway.pipeline.filters import Filters, HeldAnswer
from llama_gateway.pipeline.transcript import Transcript


class Outlet:
    def __init__(
        self,
        reply: Reply,
        transcript: Transcript,
        filters: Filters | None,
        *,
        holds_answer: bool = False,
        drops_thought: bool = False,
    ) -> None:
        self._reply, self._transcript, self._filters = reply, transcript, filters
        self._held_answer = HeldAnswer() if holds_answer else None
        self._drops_thought = drops_thought

    @property
    def stop_found(self) -> str | None:
        return self._filters.stop_found if self._filters else None

    async def deliver(self, chunks: list[Json]) -> None:
        accepted = []
        try:
            for chunk in chunks:
                if not self.stop_found and self._transcript.accept(chunk):
                    accepted += self._mend([chunk])
        finally:
            await self._pass_on(accepted)

    async def end_at_stop(self, *, names_it: bool) -> None:
        named = {"stop_sequence": self.stop_found} if names_it else {}
        await self._pass_on(self._transcript.closing_chunks({"finish_reason": "stop", **named}))

    async def end_for_the_engine(self) -> None:
        await self._pass_on(self._mend(self._transcript.closing_chunks()))

    def _mend(self, chunks: list[Json]) -> list[Json]:
        if self._drops_thought:
            for choice in (choice for chunk in chunks for choice in chunk["choices"]):
                choice["delta"].pop("reasoning_content", None)
        return self._filters.apply(chunks) if self._filters else chunks

    def _pass_on(self, chunks: list[Json]) -> Awaitable[None]:
        if self._held_answer:
            is_answering = not self._transcript.has_tool_call
            chunks = self._held_answer.apply(chunks, is_answering=is_answering)
        return self._reply.put(chunks)
