"""The launch settings that change speed and leave quality alone."""

from typing import Any

import psutil

from llama_gateway.config.flags import Flag, number_of, value_of, without
from llama_gateway.config.settings import ModelSettings
from llama_gateway.launch.memory import DEFAULT_FIT_TARGET, DEFAULT_UBATCH
from llama_gateway.launch.plan import DRAFT_THRESHOLD, Plan

Candidate = dict[str, Any]
"""A value for each knob, as the config spells it."""

# The knobs that live in `args`. The others are keys of their own.
FLAGS = {
    "draft_threshold": "--spec-draft-p-min",
    "n_cpu_moe": "--n-cpu-moe",
    "ubatch": "--ubatch-size",
    "threads": "--threads",
}
_SMALLEST_MARGIN = 512


def starting_point(plan: Plan, can_draft: bool) -> Candidate:
    """The knobs that apply to this launch, at their present values."""
    flags, header = plan.flags, plan.profile.header
    start: Candidate = {"mtp": plan.draft or "off"}
    if can_draft:
        start["draft_threshold"] = float(
            value_of(flags, FLAGS["draft_threshold"]) or DRAFT_THRESHOLD
        )
    if plan.hardware.devices and plan.placement == "fit" and len(plan.model.fit_target) < 2:
        start["fit_target"] = number_of(flags, "--fit-target", DEFAULT_FIT_TARGET)
    elif plan.hardware.devices and header and number_of(flags, FLAGS["n_cpu_moe"], 0):
        start["n_cpu_moe"] = min(number_of(flags, FLAGS["n_cpu_moe"], 0), header.blocks)
    start["ubatch"] = number_of(flags, FLAGS["ubatch"], DEFAULT_UBATCH)
    threads = number_of(flags, FLAGS["threads"], -1)
    start["threads"] = threads if threads > 0 else _cores()
    return start


def directions(knob: str, best: Candidate, prefill_tokens: int) -> tuple[list[Any], list[Any]]:
    """The values to try below and above the present one, nearest first."""
    now = 0 if best[knob] == "off" else best[knob]
    values: list[Any] = []
    if knob == "mtp" and "draft_threshold" in best:
        # Off comes first, since it may win even where a shorter draft loses.
        return ["off"] * bool(now) + [n for n in (4, 3, 2, 1) if n < now], [
            n for n in (1, 2, 3, 4, 6) if n > now
        ]
    if knob == "draft_threshold" and best["mtp"] != "off":
        values = [0.0, 0.5, 0.75, 0.9]
    elif knob == "fit_target":
        values = [now + step for step in (-1024, -512, -256, 512) if now + step >= _SMALLEST_MARGIN]
    elif knob == "n_cpu_moe":
        values = [now + step for step in (-8, -4, -2, -1, 2) if now + step >= 0]
    elif knob == "ubatch":
        values = [size for size in (128, 256, 512, 1024, 2048) if size <= prefill_tokens]
    elif knob == "threads":
        cores = _cores()
        values = [max(cores // 2, 1), max(cores * 3 // 4, 1), cores, psutil.cpu_count() or cores]
    ordered = sorted(set(values))
    return [v for v in reversed(ordered) if v < now], [v for v in ordered if v > now]


def apply(model: ModelSettings, changes: Candidate) -> ModelSettings:
    flags = {FLAGS[knob]: value for knob, value in changes.items() if knob in FLAGS}
    args = (*without(model.args, *flags), *(Flag.of(*flag) for flag in flags.items()))
    keys = {"mtp": changes.get("mtp", model.mtp), "args": args}
    if "fit_target" in changes:
        keys["fit_target"] = (changes["fit_target"],)
    return model.model_copy(update=keys)


def _cores() -> int:
    return psutil.cpu_count(logical=False) or 1
