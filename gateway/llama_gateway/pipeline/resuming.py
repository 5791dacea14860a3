"""When a chat reply can be cut and carried on, and the request that carries it on."""

import time

from llama_gateway.config.flags import find, number_of, value_of
from llama_gateway.engine.instance import Instance
from llama_gateway.launch.plan import Plan
from llama_gateway.pipeline.transcript import Transcript
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.shaping.tools import CALL_TAG

# Their state starts afresh with each request: a grammar's position, or a list of probabilities.
_STATEFUL_FIELDS = ("grammar", "json_schema", "logprobs", "n_probs", "mirostat")
_STATEFUL_FLAGS = (
    "--grammar",
    "--grammar-file",
    "--json-schema",
    "--json-schema-file",
    "--mirostat",
)
_FEWEST_TOKENS_PER_RUN = 8


class Resumer:
    def __init__(self, shaped: Shaped, transcript: Transcript, plan: Plan) -> None:
        self._transcript, self._shaped = transcript, shaped
        self._thinking, self._limit = shaped.thinking, shaped.limit
        self._prefill = shaped.prefill or {}
        self._is_stateless = _is_stateless(shaped, plan)
        self._inline_end = end_of_inline_thought(shaped, plan)
        self._furthest_read: int | None = None
        """How far the prefill got before a pause; None until there has been one."""
        self._run_began = self._protected_until = 0.0

    def begin_run(self) -> None:
        self._run_began, self._protected_until = time.monotonic(), 0

    def note_pause(self) -> None:
        progress = self._transcript.progress or {}
        self._furthest_read = max(self._furthest_read or 0, progress.get("processed", 0))

    def can_continue(self, instance: Instance) -> bool:
        transcript = self._transcript
        if not self._is_stateless or transcript.has_tool_call:
            return False
        if not transcript.has_output:
            return True
        if "tools" in self._shaped.options and CALL_TAG in "".join(self._so_far()):
            return False  # As a prefill, it would be held to the grammar of a call.
        if self._inline_end:
            thought, answer = self._so_far()
            # Between the two, a prefill would open the thought again.
            if not answer and self._inline_end in "".join(transcript.content):
                return False
            return (True, bool(thought), bool(answer)) in instance.continuations
        has_thought = bool(transcript.reasoning or self._prefill.get("reasoning_content"))
        has_answer = bool(transcript.content or self._prefill.get("content"))
        return (self._thinking, has_thought, has_answer) in instance.continuations

    def is_complete(self) -> bool:
        limit, transcript = self._limit, self._transcript
        return transcript.is_finished or (limit is not None and transcript.tokens >= max(limit, 1))

    def may_pause(self, instance: Instance) -> bool:
        transcript, plan = self._transcript, instance.plan
        progress = transcript.progress
        if not progress or not plan.need or self.is_complete() or not self.can_continue(instance):
            return False
        tokens = progress["total"] + transcript.run_tokens
        if plan.need.sequence_bytes(tokens, self._shaped.turns + 2) > plan.cache_bytes:
            return False  # All of it would be read again.
        if transcript.run_tokens:
            return self._furthest_read is None or self._has_had_its_turn()
        gained = self._furthest_read is None or progress["processed"] > self._furthest_read
        return (
            gained
            and not transcript.has_output
            and not instance.exact_matches.may_result(0, progress)
        )

    def _has_had_its_turn(self) -> bool:
        """After a pause it writes for as long as it took to start again, so it always gains."""
        now = time.monotonic()
        self._protected_until = self._protected_until or now + (now - self._run_began)
        return (
            self._transcript.run_tokens >= _FEWEST_TOKENS_PER_RUN and now >= self._protected_until
        )

    def continued(self, shaped: Shaped) -> Shaped:
        """The request, with the reply so far as its prefill."""
        if not self._transcript.has_output:
            return shaped
        thought, answer = self._so_far()
        so_far = {"role": "assistant", "content": answer, "reasoning_content": thought}
        history = shaped.body["messages"][: -1 if self._prefill else None]
        left = None if self._limit is None else self._limit - self._transcript.tokens
        return shaped.with_messages([*history, so_far]).with_options({"max_tokens": left})

    def _so_far(self) -> tuple[str, str]:
        thought, answer = "".join(self._transcript.reasoning), "".join(self._transcript.content)
        if self._inline_end:
            thought, _, answer = answer.partition(self._inline_end)
            answer = answer.lstrip("\n")
        if answer:
            thought = thought.removesuffix("\n")  # The engine adds one when it closes the thought.
        prefill = self._prefill
        return prefill.get("reasoning_content", "") + thought, prefill.get("content", "") + answer


def end_of_inline_thought(shaped: Shaped, plan: Plan) -> str:
    """The closing tag, where the engine is told to leave the thought in the answer's text."""
    if not shaped.thinking:
        return ""
    form = shaped.options.get("reasoning_format") or value_of(plan.flags, "--reasoning-format")
    is_answering = shaped.prefill and shaped.prefill["content"]
    tags = plan.profile.traits.closed_thought.split()
    return tags[-1] if form == "none" and tags and not is_answering else ""


def _is_stateless(shaped: Shaped, plan: Plan) -> bool:
    body, flags = shaped.options, plan.model.args
    return not (
        shaped.results > 1
        or any(body.get(field) for field in _STATEFUL_FIELDS)
        or body.get("seed", number_of(flags, "--seed", -1)) != -1
        or body.get("tool_choice") == "required"
        or (body.get("response_format") or {}).get("type", "text") != "text"
        or find(flags, *_STATEFUL_FLAGS)
    )
