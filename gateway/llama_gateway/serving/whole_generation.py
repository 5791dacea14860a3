"""A generation that the engine answers all at once."""

from llama_gateway.dialects.base import Dialect, Form
from llama_gateway.engine.instance import Instance
from llama_gateway.serving import exact_match
from llama_gateway.serving.budget import fit_budget
from llama_gateway.serving.call import Call
from llama_gateway.serving.relay import Job
from llama_gateway.shaping.shaped import Shaped


class WholeGeneration(Job):
    """For what the engine leaves out of a stream, such as the logprobs of tokens with no text."""

    def __init__(self, call: Call, dialect: Dialect, name: str, shaped: Shaped) -> None:
        self.width, self.prompt_field = shaped.width, dialect.prompt_field
        self.has_images = shaped.has_images
        self._call, self._path, self._name, self._shaped = call, dialect.engine_path, name, shaped

    @staticmethod
    def is_needed(shaped: Shaped, dialect: Dialect) -> bool:
        body = shaped.body
        if body.get("stream") or not dialect.is_engines_own:
            return False
        is_native_batch = dialect.form is Form.NATIVE and (
            shaped.width > 1 or isinstance(body.get("prompt"), list)
        )
        return is_native_batch or any(
            body.get(f) for f in ("logprobs", "n_probs", "response_fields")
        )

    async def attempt(self, instance: Instance) -> None:
        shaped, record = self._shaped, self._call.record
        await fit_budget(shaped, instance)
        request = exact_match.avoid(instance, shaped.body, shaped.adjustments)
        instance.unstreamed_in_flight += 1
        try:
            with exact_match.remembering(
                instance, request, lambda: (record.tokens["generated"], None)
            ):
                reply = await instance.link.work(self._path, request)
                if isinstance(reply, dict):
                    record.timings = reply.get("timings", {})
                    reply |= {"model": self._name} if "model" in reply else {}
        finally:
            instance.unstreamed_in_flight -= 1
        await self._call.reply.send_json(reply)
