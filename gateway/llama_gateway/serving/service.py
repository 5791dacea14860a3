"""The path of a request: name a model and mode, shape, wait for a slot, relay."""

from collections.abc import Awaitable, Callable

from llama_gateway.config.settings import Kind
from llama_gateway.dialects import anthropic, openai
from llama_gateway.dialects.base import Dialect, Form
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.instance import Instance
from llama_gateway.serving import retrieval
from llama_gateway.serving.call import Call
from llama_gateway.serving.generation import Generation
from llama_gateway.serving.images import inline_images
from llama_gateway.serving.lease import Lease
from llama_gateway.serving.pool import Pool
from llama_gateway.serving.relay import Errand, relay
from llama_gateway.serving.whole_generation import WholeGeneration
from llama_gateway.shaping.names import Target, resolve_target
from llama_gateway.shaping.shape import shape
from llama_gateway.shaping.shaped import Shaped


class Service:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool

    async def generate(self, call: Call, dialect: Dialect) -> None:
        target = self._name(call, "chat")
        with self._admit(call, target) as lease:
            shaped = await self._shape(call, dialect, target, lease)
            if WholeGeneration.is_needed(shaped, dialect):
                await relay(WholeGeneration(call, dialect, target.name, shaped), lease, call.record)
                return
            await relay(Generation(call, dialect, target.name, shaped, lease), lease, call.record)
        await call.reply.finish()

    async def explain(self, call: Call) -> None:
        target = self._name(call, "chat")
        with self._admit(call, target) as lease:
            shaped = await self._shape(call, openai.CHAT, target, lease)
        await call.reply.send_json(
            {
                "model": target.model,
                "mode": shaped.mode,
                "thinking": shaped.thinking,
                "priority": call.record.priority,
                "request": shaped.body,
                "sources": shaped.sources,
                "adjustments": shaped.adjustments,
            }
        )

    async def apply_template(self, call: Call) -> None:
        async def render(instance: Instance, request: Json) -> object:
            return await instance.link.ask("/apply-template", request)

        await self._use_template(call, openai.CHAT, render)

    async def count_tokens(self, call: Call) -> None:
        async def count(instance: Instance, request: Json) -> object:
            prompt = await instance.link.render(request)
            return {"input_tokens": len(await instance.link.tokenize(prompt))}

        await self._use_template(call, anthropic.MESSAGES, count)

    async def use_tokenizer(self, call: Call, path: str) -> None:
        with self._admit(call, self._name(call, None)) as lease:
            await lease.profile()
            errand = Errand(lambda instance: instance.link.ask(path, call.request))
            await relay(errand, lease, call.record)
        await call.reply.send_json(errand.answer)

    async def retrieve(self, call: Call, route: retrieval.Route) -> None:
        target, request = self._name(call, route.kind), route.request(call.request)
        with self._admit(call, target) as lease:
            await lease.profile()
            errand = Errand(
                lambda instance: instance.link.work(route.engine_path, request), width=1
            )
            await relay(errand, lease, call.record)
        reply = route.reply(errand.answer, call.request, call.record.adjustments)
        call.record.timings = {"prompt_n": reply.get("usage", {}).get("prompt_tokens", 0)}
        await call.reply.send_json(reply | {"model": target.name})

    def _name(self, call: Call, kind: Kind | None) -> Target:
        target = resolve_target(call.request.get("model"), self._pool.settings, kind)
        call.record.model = target.model
        call.record.priority = call.priority or target.alias.priority
        if target.is_stand_in:
            reason = f"The name is unknown, so {target.model} answers."
            call.record.adjustments["default-model"] = reason
        return target

    def _admit(self, call: Call, target: Target) -> Lease:
        return self._pool.admit(target.model, call.record.priority, call.size, call.patience)

    async def _shape(self, call: Call, dialect: Dialect, target: Target, lease: Lease) -> Shaped:
        supervisor, record = lease.model.supervisor, call.record
        profile = await lease.profile()
        shaped = shape(call.request, dialect, target, supervisor.model, profile, supervisor.context)
        # One dictionary from here on, so that later adjustments reach the header too.
        shaped.adjustments = record.adjustments = record.adjustments | shaped.adjustments
        record.mode = shaped.mode
        if dialect.form is Form.CHAT:
            await inline_images(
                shaped, self._pool.settings, call.size, has_projector=bool(profile.projector)
            )
        return shaped

    async def _use_template(
        self, call: Call, dialect: Dialect, use: Callable[[Instance, Json], Awaitable[object]]
    ) -> None:
        target = self._name(call, "chat")
        with self._admit(call, target) as lease:
            shaped = await self._shape(call, dialect, target, lease)
            errand = Errand(lambda instance: use(instance, shaped.body))
            await relay(errand, lease, call.record)
        await call.reply.send_json(errand.answer)
