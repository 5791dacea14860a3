"""Launches and times the search's candidates on the real engine."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import replace

import psutil

from llama_gateway.catalog.profile import resolve_profile
from llama_gateway.config.settings import Settings
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.host import Host
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.probe import probe_facts
from llama_gateway.engine.trial import find_working, launch
from llama_gateway.errors import ApiError, EngineLost
from llama_gateway.launch.learned import Learned
from llama_gateway.tuning import knobs
from llama_gateway.tuning.knobs import Candidate
from llama_gateway.tuning.search import Search, Trial
from llama_gateway.tuning.tasks import MAX_TOKENS, TASKS, filler

_TASKS = ("python", "creative", "maths", "rewrite")
_FAR_BEHIND = 0.8
log = logging.getLogger(__name__)


def other_engines() -> list[int]:
    """Returns the ids of the llama-server processes that are running already."""
    return [
        p.pid for p in psutil.process_iter(["name"]) if "llama-server" in (p.info["name"] or "")
    ]


class Tuner:
    """Launches a model with each candidate's settings, and times it."""

    def __init__(self, settings: Settings, name: str) -> None:
        model = settings.models[name]
        profile = resolve_profile(model, settings.folder, download=True)
        self.search: Search | None = None
        self.configured: Candidate = {}
        """The knobs as the file has them, which remembered steps may have moved."""
        self._facts = probe_facts(settings, model, profile)
        self._folder = settings.folder
        self._learned = self._facts.remembered()
        self._prompt_tokens = 2048 if self._facts.hardware.devices else 512

    async def run(self, budget: float) -> None:
        deadline = time.monotonic() + budget
        with suppress(TimeoutError):
            async with asyncio.timeout(budget):
                # This launch also brings the file into the page cache.
                self._learned = await find_working(Host(), self._facts, self._folder)
                plan = self._facts.plan(self._learned)
                drafting = replace(self._facts, model=knobs.apply(plan.model, {"mtp": 2}))
                can_draft = bool(drafting.plan(self._learned).draft)
                self.configured = knobs.starting_point(self._facts.plan(Learned()), can_draft)
                start = knobs.starting_point(plan, can_draft)
                self.search = Search(
                    start, self._measure, self._prompt_tokens, plan.expert_cache_room
                )
                await self.search.run(deadline)

    def changes(self, candidate: Candidate) -> Candidate:
        return {k: value for k, value in candidate.items() if value != self.configured.get(k)}

    async def _measure(self, candidate: Candidate, best_so_far: Trial | None) -> Trial:
        model = knobs.apply(self._facts.model, self.changes(candidate))
        kept = Learned(context=self._learned.context)
        trial = Trial(candidate)
        plan = replace(self._facts, model=model).plan(kept)
        async with launch(Host(), plan, self._folder) as instance:
            try:
                if failure := await instance.prove():
                    trial.error = failure.summary
                else:
                    await self._time(instance, trial, best_so_far)
            except EngineLost:
                trial.error = (await instance.lost()).summary
            except ApiError as error:
                trial.error = str(error)
        if trial.error:
            trial.outcome = "failed"
        knob_values = " ".join(f"{knob}={value}" for knob, value in candidate.items())
        log.info("%s: %s", knob_values, trial.error or f"{trial.tokens_per_second:.1f} tok/s")
        return trial

    async def _time(self, instance: Instance, trial: Trial, best_so_far: Trial | None) -> None:
        # The same length and seed for every candidate, with the sampling that drafts really meet.
        mode = self._facts.profile.family.modes.get("coding")
        fixed = {
            "cache_prompt": False,
            "ignore_eos": True,
            "seed": 1,
            **(mode.sampling() if mode else {}),
        }
        for task in _TASKS:
            if trial.speeds and len(TASKS[task]) + 2 * MAX_TOKENS > instance.context:
                continue  # No token is shorter than a byte.
            request: Json = {
                "messages": [{"role": "user", "content": TASKS[task]}],
                "n_predict": MAX_TOKENS,
                # A thought would stand in the way of the copying.
                "chat_template_kwargs": {"enable_thinking": task != "rewrite"},
            }
            reply = await instance.client.complete(Form.CHAT, request | fixed)
            trial.speeds.append(reply["timings"]["predicted_per_second"])
            if best_so_far and trial.speeds[0] < _FAR_BEHIND * best_so_far.speeds[0]:
                trial.outcome = "dropped"
                return
        length = min(self._prompt_tokens, instance.context // 2)
        tokens = (await instance.client.tokenize(filler(length // 8 + 1)))[:length]
        request = {"prompt": tokens, "n_predict": 2, **fixed}
        reply = await instance.client.complete(Form.NATIVE, request)
        trial.prefill_tokens_per_second = reply["timings"]["prompt_per_second"]
