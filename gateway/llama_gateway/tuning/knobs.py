"""The launch settings that change speed and leave quality alone."""

from typing import Any

import psutil

from llama_gateway.config.flags import Flag, find, number_of, value_of, without
from llama_gateway.config.settings import ModelSettings
from llama_gateway.config.values import MIB
from llama_gateway.launch.memory import DEFAULT_FIT_TARGET, DEFAULT_UBATCH, usable_vram
from llama_gateway.launch.plan import Plan

Candidate = dict[str, Any]
"""A value for each knob, as the config spells it."""

# The knobs that live in `args`. The others are keys of their own.
_FLAGS = {
    "draft_threshold": "--spec-draft-p-min",
    "draft_sampling": "--spec-draft-sampling",
    "ngram_drafts": "--spec-type",
    "expert_cache": "--moe-cache-mib",
    "cpu_share": "--moe-cache-cpu-share",
    "load_mode": "--load-mode",
    "n_cpu_moe": "--n-cpu-moe",
    "ubatch": "--ubatch-size",
    "threads": "--threads",
}
_NGRAM = "ngram-mod"
_SMALLEST_MARGIN = 512
_CACHE_STEP = 256


def starting_point(plan: Plan, can_draft: bool) -> Candidate:
    """Returns the knobs that apply to this launch, at their present values."""
    flags, header = plan.flags, plan.profile.header
    start: Candidate = {"mtp": plan.draft or "off"}
    if can_draft:
        start |= _drafting_knobs(plan)
    if (
        plan.hardware.devices
        and plan.placement == "fit"
        and "," not in value_of(flags, "--fit-target")
    ):
        start["fit_target"] = number_of(flags, "--fit-target", DEFAULT_FIT_TARGET)
    elif plan.hardware.devices and header and number_of(flags, _FLAGS["n_cpu_moe"], 0):
        start["n_cpu_moe"] = min(number_of(flags, _FLAGS["n_cpu_moe"], 0), header.blocks)
    if usable_vram(plan.hardware, flags) and header and header.get("expert_count"):
        start |= _expert_knobs(plan)
    start["ubatch"] = number_of(flags, _FLAGS["ubatch"], DEFAULT_UBATCH)
    threads = number_of(flags, _FLAGS["threads"], -1)
    start["threads"] = threads if threads > 0 else _cores()
    return start


def _drafting_knobs(plan: Plan) -> Candidate:
    binary, threshold = plan.binary, _FLAGS["draft_threshold"]
    knobs: Candidate = {
        "draft_threshold": float(value_of(plan.flags, threshold) or binary.default_of(threshold, 0))
    }
    if binary.has(_FLAGS["draft_sampling"]):
        knobs["draft_sampling"] = value_of(plan.flags, _FLAGS["draft_sampling"], "greedy")
    own = value_of(plan.model.args, "--spec-type", "off")
    is_free = own in ("off", _NGRAM) and not find(plan.flags, "--spec-default")
    if binary.mentions("--spec-type", _NGRAM) and is_free:
        knobs["ngram_drafts"] = own
    return knobs


def _expert_knobs(plan: Plan) -> Candidate:
    knobs: Candidate = {}
    if plan.binary.has(_FLAGS["expert_cache"]):
        knobs["expert_cache"] = number_of(plan.flags, _FLAGS["expert_cache"], 0)
    if plan.binary.has(_FLAGS["cpu_share"]):
        knobs["cpu_share"] = float(value_of(plan.flags, _FLAGS["cpu_share"], "0"))
    # One that locks the weights, or comes from an older spelling, is the user's own choice.
    mode = value_of(plan.flags, _FLAGS["load_mode"], "auto")
    is_free = mode == value_of(plan.model.args, _FLAGS["load_mode"], "auto") and "mlock" not in mode
    if plan.binary.has(_FLAGS["load_mode"]) and is_free:
        knobs["load_mode"] = mode
    return knobs


def directions(
    knob: str, best: Candidate, prompt_tokens: int, cache_room: int
) -> tuple[list[Any], ...]:
    """Series of values to try, each leading away from the present one."""
    drafts = best["mtp"] != "off"
    words = {
        "draft_sampling": ["greedy", "probabilistic"] if drafts else [],
        "ngram_drafts": ["off", _NGRAM],
        "load_mode": ["auto", "none"],
    }
    if knob in words:
        return tuple([word] for word in words[knob] if word != best[knob])
    now = 0 if best[knob] == "off" else best[knob]
    values = sorted(set(_numbers(knob, now, best, prompt_tokens, cache_room)))
    lower, higher = [v for v in reversed(values) if v < now], [v for v in values if v > now]
    # Off comes first, since it may win even where a shorter draft loses.
    return (["off", *lower] if knob == "mtp" and drafts else lower), higher


def _numbers(knob: str, now: Any, best: Candidate, prompt_tokens: int, room: int) -> list[Any]:
    match knob:
        case "mtp" if "draft_threshold" in best:
            return [1, 2, 3, 4, 6]
        case "draft_threshold" if best["mtp"] != "off":
            return [0.0, 0.5, 0.75, 0.9]
        case "fit_target":
            return [now + n for n in (-1024, -512, -256, 512) if now + n >= _SMALLEST_MARGIN]
        case "n_cpu_moe":
            return [now + step for step in (-8, -4, -2, -1, 2) if now + step >= 0]
        case "expert_cache":
            steps = max(room, 0) // MIB // _CACHE_STEP
            return [int(steps * share) * _CACHE_STEP for share in (0, 0.25, 0.5, 0.75, 0.95)]
        case "cpu_share" if best.get("expert_cache"):
            return [0.0, 0.5, 0.8, 0.95]
        case "ubatch":
            return [size for size in (128, 256, 512, 1024, 2048) if size <= prompt_tokens]
        case "threads":
            cores = _cores()
            return [max(cores // 2, 1), max(cores * 3 // 4, 1), cores, psutil.cpu_count() or cores]
    return []


def as_config(changes: Candidate) -> tuple[dict[str, Any], dict[str, Any]]:
    """Returns the keys and the flags to set. None removes a flag."""
    keys = {knob: value for knob, value in changes.items() if knob not in _FLAGS}
    flags = {_FLAGS[k]: None if v == "off" else v for k, v in changes.items() if k in _FLAGS}
    return keys, flags


def apply(model: ModelSettings, changes: Candidate) -> ModelSettings:
    """Returns a model's settings with these changes."""
    keys, flags = as_config(changes)
    added = (Flag.of(name, value) for name, value in flags.items() if value is not None)
    if "fit_target" in keys:
        keys["fit_target"] = (keys["fit_target"],)
    return model.model_copy(update=keys | {"args": (*without(model.args, *flags), *added)})


def _cores() -> int:
    return psutil.cpu_count(logical=False) or 1
