"""One generation, relayed from the engine to the client as its tokens come.

The engine is asked for a stream even when the client is not: it notices a closed connection
reliably only then, and only a stream shows progress.
"""

import asyncio
from dataclasses import replace

from llama_gateway.cache.claim import SlotClaim
from llama_gateway.cache.reading import Outcome
from llama_gateway.cache.stops import Stop
from llama_gateway.dialects.base import Dialect, Form
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.client import EventStream
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.quirks import exact_match
from llama_gateway.errors import EngineLost, SchemaRefused
from llama_gateway.pipeline.attempts import Job, Paused
from llama_gateway.pipeline.budget import budget_after_prefill, fit_budget
from llama_gateway.pipeline.call import Call
from llama_gateway.pipeline.filters import Filters
from llama_gateway.pipeline.outlet import Outlet
from llama_gateway.pipeline.prefix_reading import read_to_stop
from llama_gateway.pipeline.resuming import Resumer, end_of_inline_thought
from llama_gateway.pipeline.transcript import Transcript
from llama_gateway.pool.lease import Lease
from llama_gateway.shaping.limits import BUDGET_FIELD
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.tools import outline_tools
from llama_gateway.telemetry.records import Phase

# So few tokens fit a socket's buffer, so a slow reader cannot hold the slot with them.
_SHORT_REPLY = 256
# So many of a reply's last tokens tell it from another reply to the same prompt.
_ENDING_PIECES = 16


class Generation(Job):
    def __init__(self, call: Call, dialect: Dialect, shaped: Shaped, lease: Lease) -> None:
        self.width, self.prompt_field = shaped.results, dialect.prompt_field
        self._is_chat = dialect.form is Form.CHAT
        self._call, self._dialect = call, dialect
        self._shaped, self._lease = shaped, lease
        self._streamed = bool(shaped.options.get("stream"))
        self._is_fitted = self._is_pausing = self._is_finished = False
        self._start_over()

    def can_retry(self, instance: Instance) -> bool:
        resumer = self._resumer
        if not self._transcript.has_output or (resumer and resumer.can_continue(instance)):
            return True
        if not self._streamed:
            self._start_over()
        return not self._streamed

    async def attempt(self, instance: Instance) -> None:
        if not self._is_fitted:
            self._shaped, self._is_fitted = await fit_budget(self._shaped, instance.client), True
        try:
            await self._run(instance)
        except SchemaRefused:
            if self._transcript.has_output or not (outlined := outline_tools(self._shaped)):
                raise
            self._shaped = outlined
            await self._run(instance)
        transcript = self._transcript
        if self._shaped.answer_format and transcript.content and not transcript.has_tool_call:
            self._ask_again_in_format(instance)
            await self._run(instance)

    async def finish(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            await self._call.reply.finish()

    def _start_over(self) -> None:
        shaped = self._shaped
        self._transcript = Transcript(shaped.form, shaped.choices, shaped.results)
        self._resumer: Resumer | None = None
        self._outlet = Outlet(self._call.reply, self._transcript, None)
        self._is_second_answer = False
        self._call.reply.begin(streamed=self._streamed)

    def _ask_again_in_format(self, instance: Instance) -> None:
        """It has chosen to answer. Its thought is kept, and is closed at once."""
        shaped, transcript = self._shaped, self._transcript
        transcript.drop_answer(keeps_thought=(True, True, False) in instance.continuations)
        changes = {**(shaped.answer_format or {}), "tool_choice": "none"}
        changes |= {BUDGET_FIELD: 1} if transcript.reasoning else {}
        self._shaped = replace(shaped.with_options(changes), answer_format=None)
        self._resumer, self._is_second_answer = None, True

    async def _run(self, instance: Instance) -> None:
        transcript, record, lease = self._transcript, self._call.record, self._lease
        shaped = await self._next_request(instance)
        transcript.begin_run()
        self._is_pausing = False
        claiming = lease.model.cache.claim(
            instance,
            self._shaped,
            self._outcome,
            record,
            session=self._call.session,
            is_urgent=lease.is_urgent,
            is_streamed=True,
        )
        try:
            async with claiming as claim:
                for stop in () if transcript.has_output else claim.stops:
                    await self._read_to_stop(instance, claim, stop)
                with instance.exact_matches.remembering(
                    shaped.request, lambda: (transcript.run_tokens, transcript.progress)
                ):
                    # In a task of its own, each token wakes three frames and not a dozen.
                    await asyncio.create_task(self._stream(instance, shaped, claim))
        except EngineLost:
            if not (self._resumer and self.width == 1 and self._resumer.is_complete()):
                raise
            if not transcript.has_usage:
                await self._outlet.end_for_the_engine()
        finally:
            self._lease.when_asked_to_pause(None)
            record.timings = transcript.timings

    def _outcome(self) -> Outcome:
        transcript = self._transcript
        return Outcome(
            transcript.progress,
            transcript.run_tokens,
            awaits_tool=transcript.has_tool_call,
            is_paused=self._is_pausing,
            text="".join((transcript.content or transcript.reasoning)[-_ENDING_PIECES:]),
        )

    async def _read_to_stop(self, instance: Instance, claim: SlotClaim, stop: Stop) -> None:
        resumer = self._resumer if self._lease.may_be_paused else None

        async def on_progress(chunk: Json) -> None:
            await self._deliver([chunk])
            self._lease.set_pausable(bool(resumer and resumer.may_pause(instance)))

        try:
            await read_to_stop(instance, claim, stop, self._lease, on_progress)
        except Paused:
            assert resumer
            self._is_pausing = True
            resumer.note_pause()
            raise
        self._lease.set_pausable(False)
        self._transcript.begin_run()

    async def _next_request(self, instance: Instance) -> Shaped:
        shaped = self._shaped
        if self._is_chat:
            if not self._resumer:
                self._resumer = Resumer(shaped, self._transcript, instance.plan)
                self._outlet = Outlet(
                    self._call.reply,
                    self._transcript,
                    Filters.of(shaped, end_of_inline_thought(shaped, instance.plan)),
                    holds_answer=bool(shaped.answer_format),
                    drops_thought=self._is_second_answer,
                )
                await self._echo_prefill()
            self._resumer.begin_run()
            shaped = await budget_after_prefill(self._resumer.continued(shaped), instance.client)
        # With MTP a match does not abort, and the stream will show it.
        if not instance.plan.draft and instance.exact_matches.must_bypass(shaped.request):
            return shaped.with_options(exact_match.BYPASS, exact_match.ADJUSTMENT)
        return shaped

    async def _stream(self, instance: Instance, shaped: Shaped, claim: SlotClaim) -> None:
        lease, transcript, matches = self._lease, self._transcript, instance.exact_matches
        resumer = self._resumer if lease.may_be_paused else None
        self._call.record.adjust(shaped.adjustments)
        request = shaped.request | claim.placement
        opening = instance.client.stream(shaped.form, request, has_images=shaped.has_images)
        async with opening as stream:
            chunks = await stream.read()
            await claim.begun()
            if file := await claim.better_file(
                chunks[0].get("prompt_progress") if chunks else None
            ):
                stream.close()
                await claim.restore(file)
                return await self._stream(instance, shaped, claim)
            if matches.has_struck(chunks, has_prefill=bool(self._shaped.prefill)):
                stream.close()
                afresh = shaped.with_options(exact_match.BYPASS, exact_match.ADJUSTMENT)
                return await self._stream(instance, afresh, claim)
            # In a prefill nothing arrives for a whole batch, so the pause cannot wait for it.
            lease.when_asked_to_pause(lambda: None if transcript.run_tokens else stream.close())
            while chunks:
                was_in_prefill = not transcript.run_tokens
                await self._deliver(chunks)
                if self._outlet.stop_found:
                    break
                if resumer and (was_in_prefill or lease.has_rivals):
                    lease.set_pausable(resumer.may_pause(instance))
                    if lease.asked_to_pause and transcript.ends_with_whole_token:
                        await self._cut(stream, matches.tokens_to_discard)
                chunks = await stream.read()
            if self._outlet.stop_found:
                return await self._outlet.end_at_stop(names_it=self._dialect.names_stop)
            if stream.was_closed and resumer:
                self._is_pausing = True
                resumer.note_pause()
                raise Paused
            if not transcript.is_finished or not transcript.has_usage:
                raise EngineLost
        if transcript.progress:
            matches.ran_to_its_end(transcript.progress["total"], transcript.run_tokens)
        if transcript.tokens <= _SHORT_REPLY and not (shaped.answer_format or shaped.prefill):
            await self.finish()  # It leaves now, ahead of the slot's bookkeeping.
        return None

    async def _cut(self, stream: EventStream, discard: int) -> None:
        """Close the stream, unless the reply ends within the tokens that would be discarded."""
        ahead: list[Json] = []
        goal = self._transcript.run_tokens + discard
        while discard and not any(
            c.get("timings", {}).get("predicted_n", 0) >= goal for c in ahead
        ):
            chunks = await stream.read()
            ahead += chunks
            if not chunks or any(map(_ends_reply, chunks)):
                await self._deliver(ahead)
                self._lease.set_pausable(False)
                return
        stream.close()

    async def _deliver(self, chunks: list[Json]) -> None:
        transcript, record = self._transcript, self._call.record
        await self._outlet.deliver(chunks)
        record.progress, record.written = transcript.progress, transcript.tokens
        if record.phase is Phase.READING and transcript.run_tokens:
            record.enter(Phase.WRITING)
            record.time_to_first_token = record.time_to_first_token or record.elapsed()

    async def _echo_prefill(self) -> None:
        """As the engine does in its own unstreamed replies."""
        prefill = self._shaped.prefill
        if (
            prefill
            and self._dialect.is_engines_own
            and not (self._streamed or self._is_second_answer)
        ):
            delta = {k: prefill[k] for k in ("content", "reasoning_content") if prefill.get(k)}
            choices = [{"index": index, "delta": delta} for index in range(self.width)]
            await self._call.reply.put([{"choices": choices}])


def _ends_reply(chunk: Json) -> bool:
    return any(choice.get("finish_reason") for choice in chunk["choices"])
