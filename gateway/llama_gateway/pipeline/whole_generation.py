"""A generation that the engine answers all at once."""

from collections.abc import Callable
from typing import Any

from llama_gateway.cache.reading import Outcome
from llama_gateway.config.settings import Rescue
from llama_gateway.dialects.assembly import assemble_chat
from llama_gateway.dialects.base import Dialect, Form
from llama_gateway.dialects.custom_calls import CustomCalls
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.client import EngineClient
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.quirks import exact_match
from llama_gateway.errors import ContextOverflow
from llama_gateway.pipeline.attempts import Job
from llama_gateway.pipeline.budget import fit_budget
from llama_gateway.pipeline.call import Call
from llama_gateway.pipeline.stages.base import Continue, ReplyContext, piece_of
from llama_gateway.pipeline.stages.chain import Chain
from llama_gateway.pipeline.totals import Totals, usage_of
from llama_gateway.pool.lease import Lease
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.telemetry.records import Phase


class WholeGeneration(Job):
    """Produces a reply that the engine gives all at once.

    That is for what the engine leaves out of a stream, such as the logprobs of tokens with no text.
    """

    def __init__(
        self,
        call: Call,
        dialect: Dialect,
        name: str,
        shaped: Shaped,
        lease: Lease,
        rescues: frozenset[Rescue],
    ) -> None:
        self.width, self.prompt_field = shaped.results, dialect.prompt_field
        self._call, self._name, self._shaped = call, name, shaped
        self._lease = lease
        self._rescues = rescues & {
            Rescue.CALL_IN_TEXT
        }  # The others must see the reply as it grows.
        self._reply: Any = None
        self.on_overflow: Callable[[], Shaped | None] = lambda: None
        """Gives a shorter request to try, if the prompt does not fit."""

    @property
    def message(self) -> Json | None:
        """The finished chat reply, if it has one choice."""
        if not self._reply or len(self._choices) != 1:
            return None
        message: Json = {"reasoning_content": "", "tool_calls": []} | self._choices[0]["message"]
        return message if all("function" in call for call in message["tool_calls"]) else None

    @staticmethod
    def is_needed(shaped: Shaped, dialect: Dialect) -> bool:
        options = shaped.options
        if options.get("stream") or not dialect.is_engines_own:
            return False
        is_native_batch = shaped.form.is_native and (
            shaped.results > 1 or shaped.prompt.startswith(b"[")
        )
        return is_native_batch or any(map(options.get, ("logprobs", "n_probs", "response_fields")))

    async def attempt(self, instance: Instance) -> None:
        shaped: Shaped | None = await fit_budget(self._shaped, instance.client)
        while shaped:
            try:
                await self._run(instance, shaped)
            except ContextOverflow:
                if not (shaped := self.on_overflow()):
                    raise
            else:
                shaped = self._pass_through_stages(shaped)
        if custom_calls := CustomCalls.of(self._call.body.options):
            custom_calls.rewrite_reply(self._choices)

    @property
    def _choices(self) -> list[Json]:
        return self._reply["choices"] if self._shaped.form is Form.CHAT else []

    async def _run(self, instance: Instance, shaped: Shaped) -> None:
        record, matches = self._call.record, instance.exact_matches
        if matches.must_bypass(shaped.request):
            shaped = shaped.with_options(exact_match.BYPASS, exact_match.ADJUSTMENT)
        record.adjust(shaped.adjustments)
        lease = self._lease
        async with lease.model.cache.claim(
            instance,
            shaped,
            self._outcome,
            record,
            session=self._call.session,
            is_urgent=lease.is_urgent,
            is_streamed=False,
        ) as claim:
            request = shaped.request | claim.placement
            await claim.begun()
            with matches.remembering(shaped.request, lambda: (record.tokens["generated"], None)):
                reply = await instance.client.complete(
                    shaped.form, request, has_images=shaped.has_images
                )
                if isinstance(reply, dict):
                    record.timings = reply.get("timings", {})
                    reply |= {"model": self._name} if "model" in reply else {}
        if shaped.results > 1:
            record.timings = await self._add_up(reply, instance.client)
        record.reassign(Phase.READING, Phase.WRITING, record.timings.get("predicted_ms", 0) / 1000)
        self._reply = reply

    def _pass_through_stages(self, shaped: Shaped) -> Shaped | None:
        """Treats the reply as a stream of a few pieces. Returns the next request, if any."""
        chain = Chain(ReplyContext(shaped, self._call.record, self._rescues))
        chunks = [{"choices": [piece]} for choice in self._choices for piece in _pieces(choice)]
        passed = [one for chunk in chunks for one in chain.apply(chunk)]
        if isinstance(chain.verdict, Continue):
            return chain.verdict.request
        for choice, mended in zip(
            self._choices, passed and assemble_chat(passed)["choices"], strict=True
        ):
            logprobs = choice.get("logprobs")
            choice.update(mended, logprobs=logprobs and {"refusal": None} | logprobs)
        return None

    async def finish(self) -> None:
        await self._call.reply.send_json(self._reply)

    def _outcome(self) -> Outcome:
        record = self._call.record
        tokens, spent = record.tokens, record.timings.get("prompt_ms", 0)
        read = {"total": tokens["prompt"], "processed": tokens["prompt"], "cache": tokens["cached"]}
        return Outcome(read | {"time_ms": spent} if record.timings else None, tokens["generated"])

    async def _add_up(self, reply: Any, client: EngineClient) -> Json:
        shaped = self._shaped
        totals = Totals(shaped.choices)
        if isinstance(reply, list):
            for index, result in enumerate(reply):
                totals.add(index, result.get("timings", {}))
            return totals.timings
        # Here the engine gives only the first result's figures.
        totals.add(0, reply.get("timings", {}))
        prompts = shaped.body["prompt"] if shaped.form is Form.TEXT and shaped.prompts > 1 else []
        for index, choice in enumerate(reply["choices"][1:], start=1):
            counts = {"predicted_n": len((choice.get("logprobs") or {}).get("content") or ())}
            if not index % shaped.choices:
                prompt = prompts[index // shaped.choices]
                is_text = isinstance(prompt, str)
                counts["prompt_n"] = len(await client.tokenize(prompt) if is_text else prompt)
            totals.add(index, counts)
        reply["usage"] |= usage_of(totals.timings)
        return totals.timings


def _pieces(choice: Json) -> list[Json]:
    """Cuts a whole choice into its thought, its answer, its calls and its finish."""
    message = choice["message"]
    calls = [{"index": n, **call} for n, call in enumerate(message.get("tool_calls") or ())]
    fields = message | {"tool_calls": calls}
    order = ("reasoning_content", "content", "tool_calls")
    pieces = [piece_of(choice, None, **{key: fields[key]}) for key in order if fields.get(key)]
    return [*pieces, piece_of(choice, choice["finish_reason"])]
