"""When a chat reply can be cut and carried on, and the request that carries it on."""

import time

from llama_gateway.config.flags import find, number_of
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.instance import Instance
from llama_gateway.serving import exact_match
from llama_gateway.serving.transcript import Transcript
from llama_gateway.shaping.shaped import Shaped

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
    def __init__(self, shaped: Shaped, transcript: Transcript, instance: Instance) -> None:
        self._shaped, self._transcript = shaped, transcript
        self._prefill = shaped.prefill or {}
        self._is_stateless = _is_stateless(shaped, instance)
        self._furthest_read: int | None = None
        """How far the prefill got before a pause; None until there has been one."""
        self._run_began = self._protected_until = 0.0
        self._was_paused = False

    async def begin_run(self, instance: Instance) -> None:
        if self._was_paused:
            self._was_paused = False
            await _clear_the_way(instance)
        self._run_began, self._protected_until = time.monotonic(), 0

    def note_pause(self) -> None:
        self._was_paused, progress = True, self._transcript.progress or {}
        self._furthest_read = max(self._furthest_read or 0, progress.get("processed", 0))

    def can_continue(self, instance: Instance) -> bool:
        transcript = self._transcript
        if not self._is_stateless or transcript.has_tool_call:
            return False
        return (
            not transcript.has_output
            or (
                self._shaped.thinking,
                bool(transcript.reasoning or self._prefill.get("reasoning_content")),
                bool(transcript.content or self._prefill.get("content")),
            )
            in instance.continuations
        )

    def is_complete(self) -> bool:
        limit, transcript = self._shaped.limit, self._transcript
        return transcript.is_finished or (limit is not None and transcript.tokens >= max(limit, 1))

    def may_pause(self, instance: Instance) -> bool:
        transcript, plan = self._transcript, instance.plan
        progress = transcript.progress
        if not progress or not plan.need or self.is_complete() or not self.can_continue(instance):
            return False
        if plan.need.sequence_bytes(progress["total"] + transcript.run_tokens) > plan.cache_bytes:
            return False  # All of it would be read again.
        if transcript.run_tokens:
            return self._furthest_read is None or self._has_had_its_turn()
        gained = self._furthest_read is None or progress["processed"] > self._furthest_read
        return (
            gained and not transcript.has_output and not exact_match.may_result(plan, 0, progress)
        )

    def _has_had_its_turn(self) -> bool:
        """After a pause it writes for as long as it took to start again, so it always gains."""
        now = time.monotonic()
        self._protected_until = self._protected_until or now + (now - self._run_began)
        return (
            self._transcript.run_tokens >= _FEWEST_TOKENS_PER_RUN and now >= self._protected_until
        )

    def next_request(self) -> Json:
        """The request, with the reply so far as its prefill."""
        body, transcript = self._shaped.body, self._transcript
        if not transcript.has_output:
            return body
        thought = self._prefill.get("reasoning_content", "") + "".join(transcript.reasoning)
        answer = self._prefill.get("content", "") + "".join(transcript.content)
        if answer and transcript.reasoning:
            thought = thought.removesuffix("\n")  # The engine adds one when it closes the thought.
        so_far = {"role": "assistant", "content": answer, "reasoning_content": thought}
        history = body["messages"][:-1] if self._prefill else body["messages"]
        body = body | {"messages": [*history, so_far]}
        if self._shaped.limit is not None:
            body["max_tokens"] = self._shaped.limit - transcript.tokens
        return body


async def _clear_the_way(instance: Instance) -> None:
    """Without this, a paused reply that starts like the urgent one is read again.

    The engine looks in its prompt cache only if the slot holds mostly something else.
    """
    if instance.plan.model.slots == 1:
        unrelated = {"prompt": "~ ~ ~", "n_predict": 1, "cache_prompt": False}
        await instance.link.work("/completion", unrelated)


def _is_stateless(shaped: Shaped, instance: Instance) -> bool:
    body, flags = shaped.body, instance.plan.model.args
    return not (
        shaped.width > 1
        or any(body.get(field) for field in _STATEFUL_FIELDS)
        or body.get("seed", number_of(flags, "--seed", -1)) != -1
        or body.get("tool_choice") == "required"
        or (body.get("response_format") or {}).get("type", "text") != "text"
        or find(flags, *_STATEFUL_FLAGS)
    )
