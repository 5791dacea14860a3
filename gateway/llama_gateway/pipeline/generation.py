"""One reply, made of as many runs on the engine as it takes.

A run ends with the reply's end, or with a `Continue` that says how the next one begins. A pause, a
refused schema, a second answer in a format and the rescues all give one, and a crash repeats it.
"""

from collections.abc import Callable
from dataclasses import replace

from llama_gateway.config.settings import Rescue
from llama_gateway.dialects.base import Dialect, Form
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.client import THOUGHT_CONTROL
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.quirks import exact_match
from llama_gateway.errors import ContextOverflow, EngineLost, InvalidRequest, SchemaRefused
from llama_gateway.pipeline.attempts import Job, Paused
from llama_gateway.pipeline.budget import budget_after_prefill, fit_budget
from llama_gateway.pipeline.call import Call
from llama_gateway.pipeline.engine_run import END_THOUGHT, EngineRun
from llama_gateway.pipeline.relay import Relay
from llama_gateway.pipeline.resuming import Resumer, end_of_inline_thought
from llama_gateway.pipeline.stages.base import Continue, ReplyContext
from llama_gateway.pipeline.stages.chain import Chain
from llama_gateway.pipeline.transcript import Transcript
from llama_gateway.pool.lease import Lease
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.tools import outline_tools

# So few tokens fit a socket's buffer, so a slow reader cannot hold the slot with them.
_SHORT_REPLY = 256


class Generation(Job):
    """Produces one reply from the engine's stream, across pauses, crashes and rescues."""

    def __init__(
        self, call: Call, dialect: Dialect, shaped: Shaped, lease: Lease, rescues: frozenset[Rescue]
    ) -> None:
        self.width, self.prompt_field = shaped.results, dialect.prompt_field
        self._call, self._dialect, self._lease = call, dialect, lease
        self._shaped, self._rescues = shaped, rescues
        self._streamed = bool(shaped.options.get("stream"))
        self.on_overflow: Callable[[], Shaped | None] = lambda: None
        """Gives a shorter request to try, if the prompt does not fit."""
        self._is_fitted = self._is_finished = False
        self._start_over()

    async def attempt(self, instance: Instance) -> None:
        if not self._is_fitted:
            self._shaped, self._is_fitted = await fit_budget(self._shaped, instance.client), True
        if not self._relay:
            self._prepare(instance, is_second_answer=False)
            await self._echo_prefill()
        while step := await self._run(instance):
            self._take(step, instance)
            if step.gives_way:
                raise Paused

    @property
    def message(self) -> Json | None:
        """The finished chat reply, as the model wrote it."""
        return self._transcript.as_message()

    def can_retry(self, instance: Instance) -> bool:
        resumer = self._resumer
        if not self._transcript.has_output or (resumer and resumer.can_continue()):
            return True
        if not self._streamed:
            self._start_over()
        return not self._streamed

    async def finish(self) -> None:
        if not self._is_finished:
            self._is_finished = True
            await self._call.reply.finish()

    def _start_over(self) -> None:
        shaped = self._shaped
        self._transcript = Transcript(shaped.form, shaped.choices, shaped.results)
        self._resumer: Resumer | None = None
        self._relay: Relay | None = None
        self._step = Continue()
        self._call.reply.begin(streamed=self._streamed)

    def _prepare(self, instance: Instance, *, is_second_answer: bool) -> None:
        """Sets up the stages for the request as it now is."""
        shaped, transcript = self._shaped, self._transcript
        context = ReplyContext(
            shaped,
            self._call.record,
            self._rescues,
            names_stop=self._dialect.names_stop,
            is_second_answer=is_second_answer,
        )
        if shaped.form is Form.CHAT:
            self._resumer = resumer = Resumer(shaped, transcript, instance)
            inline_end = end_of_inline_thought(shaped, instance.plan)
            context = replace(context, inline_thought_end=inline_end, can_go_on=resumer.can_answer)
        self._relay = Relay(self._call, transcript, Chain(context))

    async def _run(self, instance: Instance) -> Continue | None:
        """Runs the present step on the engine, and returns the next, if there is one."""
        relay, resumer, transcript = self._relay, self._resumer, self._transcript
        assert relay
        relay.chain.verdict = None
        run = EngineRun(
            self._call, self._lease, instance, relay, resumer, self._step, self._finish_if_short
        )
        try:
            transcript.begin_run()
            await run.run(self._shaped, await self._request(instance))
        except EngineLost:
            if not (resumer and self.width == 1 and resumer.is_complete()):
                raise
            if not transcript.has_usage:
                await relay.end_for_the_engine("length")
        except InvalidRequest as refusal:
            may_outline = isinstance(refusal, SchemaRefused) and not transcript.has_output
            if may_outline and (outlined := outline_tools(self._shaped)):
                return Continue(request=outlined)
            is_overflow = isinstance(refusal, ContextOverflow) and not transcript.has_output
            if is_overflow and (shorter := self.on_overflow()):
                return Continue(request=await fit_budget(shorter, instance.client))
            if not self._step.is_optional:
                raise
            await relay.end_for_the_engine("stop")
        finally:
            self._call.record.timings = transcript.timings
        return verdict if isinstance(verdict := relay.chain.verdict, Continue) else None

    def _take(self, step: Continue, instance: Instance) -> None:
        """Makes a step the present one. What it changes for good is changed here, and only once."""
        transcript, options = self._transcript, step.options
        if step.drops_answer:
            transcript.drop_answer(
                keeps_thought=(True, True, False) in instance.continuations.kinds
            )
            options = END_THOUGHT.options if transcript.reasoning else options
        elif transcript.is_finished:
            transcript.reopen()
        if step.request:
            self._shaped = step.request
            self._prepare(instance, is_second_answer=step.drops_answer)
        if step.closes_thought and self._resumer:
            self._resumer.close_thought()
        self._step = Continue(options, is_optional=step.is_optional)

    async def _request(self, instance: Instance) -> Shaped:
        """Returns what the engine is sent for the present step."""
        shaped = self._shaped
        if resumer := self._resumer:
            resumer.begin_run()
            shaped = resumer.continued(shaped)
            options = dict(self._step.options)
            if Rescue.THOUGHT_LOOP in self._rescues and shaped.thinking:
                options |= THOUGHT_CONTROL
            shaped = shaped.with_options(options) if options else shaped
            shaped = await budget_after_prefill(shaped, instance.client)
        # With MTP a match does not abort, and the stream will show it.
        if not instance.plan.draft and instance.exact_matches.must_bypass(shaped.request):
            return shaped.with_options(exact_match.BYPASS, exact_match.ADJUSTMENT)
        return shaped

    async def _finish_if_short(self) -> None:
        if self._transcript.tokens <= _SHORT_REPLY and not self._shaped.prefill:
            await self.finish()

    async def _echo_prefill(self) -> None:
        """Repeats the client's prefill, as the engine does in its own unstreamed replies."""
        prefill = self._shaped.prefill
        if prefill and self._dialect.is_engines_own and not self._streamed:
            delta = {k: prefill[k] for k in ("content", "reasoning_content") if prefill.get(k)}
            choices = [{"index": index, "delta": delta} for index in range(self.width)]
            await self._call.reply.put([{"choices": choices}])
