"""Looks at the models without using them: nothing here loads one, or keeps one loaded."""

import asyncio
from contextlib import suppress
from weakref import WeakKeyDictionary

import psutil

from llama_gateway.dialects.wire import Json
from llama_gateway.engine.advice import blockers, warnings
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.supervisor import State
from llama_gateway.errors import EngineLost, EngineRefusal, Unavailable
from llama_gateway.serving.model import Model
from llama_gateway.serving.pool import Pool
from llama_gateway.shaping.names import Target, resolve_target
from llama_gateway.telemetry.engine_metrics import label_and_join

_SCRAPE_WAIT = 0.5
_PEEK_WAIT = 30


class Monitor:
    def __init__(self, pool: Pool) -> None:
        self._pool = pool
        self._pages: WeakKeyDictionary[Instance, str] = WeakKeyDictionary()
        self._scrapes: dict[Instance, asyncio.Task[None]] = {}

    @property
    def is_ready(self) -> bool:
        main = self._pool.models[self._pool.settings.main_model]
        return main.supervisor.has_generated and not self._pool.is_draining

    def status(self) -> Json:
        models, memory = self._pool.models, psutil.virtual_memory()
        return {
            "ready": self.is_ready,
            "draining": self._pool.is_draining,
            "config_error": self._pool.config_error,
            "queued": sum(model.queued for model in models.values()),
            "running": sum(model.running for model in models.values()),
            "memory": {
                "ram": memory.total,
                "ram_available": memory.available,
                "gateway": psutil.Process().memory_info().rss,
            },
            "models": {name: self._model_status(model) for name, model in models.items()},
        }

    def describe(self, target: Target) -> Json:
        supervisor = self._pool.models[target.model].supervisor
        model = supervisor.model
        return {
            "id": target.name,
            "object": "model",
            "created": self._pool.started,
            "owned_by": "llama-gateway",
            "context_length": supervisor.context,
            "meta": {"n_ctx": supervisor.context},
            "root": target.model,
            "kind": model.kind,
            "mode": target.mode,
            "priority": target.alias.priority,
            "max_output_tokens": target.alias.max_tokens,
            "vision": bool(model.mmproj),
            "slots": model.slots,
        }

    async def peek(self, name: str | None, path: str) -> object:
        """One of the engine's own read-only routes."""
        model = self._pool.models[resolve_target(name, self._pool.settings, None).model]
        if instance := _ready_instance(model):
            with suppress(EngineLost, EngineRefusal, TimeoutError):
                async with asyncio.timeout(_PEEK_WAIT):
                    return await instance.link.ask(path)
        state = model.supervisor.state
        raise Unavailable(f"{model.name} is not ready; it is {state}.", code="model_not_ready")

    async def metrics(self) -> bytes:
        models = self._pool.models
        ready = {name: i for name, model in models.items() if (i := _ready_instance(model))}
        for instance in ready.values():
            # Being polled keeps the engine from noticing that an unstreamed call's client has left.
            if instance not in self._scrapes and not instance.unstreamed_in_flight:
                self._scrapes[instance] = asyncio.create_task(self._scrape(instance))
        if self._scrapes:
            # The engine answers between batches, so in a long prefill the last page has to do.
            await asyncio.wait(self._scrapes.values(), timeout=_SCRAPE_WAIT)
        gauges = {name: (m.supervisor.state, m.queued, m.running) for name, m in models.items()}
        pages = {name: self._pages.get(instance, "") for name, instance in ready.items()}
        return self._pool.metrics.render(gauges, list(State)) + label_and_join(pages)

    async def _scrape(self, instance: Instance) -> None:
        try:
            with suppress(EngineLost, EngineRefusal):
                self._pages[instance] = (await instance.link.fetch("/metrics")).decode()
        finally:
            del self._scrapes[instance]

    def _model_status(self, model: Model) -> Json:
        supervisor, metrics = model.supervisor, self._pool.metrics
        instance, plan = supervisor.instance, supervisor.plan
        speeds = (r.tokens_per_second for r in reversed(metrics.recent) if r.model == model.name)
        return {
            "state": supervisor.state,
            "pid": instance.process.pid if instance else None,
            "restarts": supervisor.restarts,
            "argv": instance.argv if instance else plan.argv if plan else [],
            "last_error": supervisor.last_error,
            "notes": plan.notes if plan else [],
            "warnings": [*blockers(plan), *warnings(plan)] if plan else [],
            "kind": supervisor.model.kind,
            "modes": supervisor.model.mode_names,
            "context": supervisor.context,
            "slots": supervisor.model.slots,
            "queued": model.queued,
            "running": model.running,
            "tokens": metrics.token_totals[model.name],
            "tokens_per_second": next(filter(None, speeds), None),
            "memory": {
                "estimated": plan.need.total if plan and plan.need else None,
                "resident": instance.process.resident_bytes() if instance else None,
                "vram": plan.hardware.vram if plan else None,
            },
        }


def _ready_instance(model: Model) -> Instance | None:
    return model.supervisor.instance if model.supervisor.state is State.READY else None
