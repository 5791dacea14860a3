"""Puts a status report into words: whether the gateway is ready, and what the user should change.

`status` and the dashboard both show these words, so that they cannot disagree.
"""

from collections.abc import Iterator
from typing import Literal

from llama_gateway.dialects.wire import Json

_Level = Literal["error", "warning", "hint"]
_LEVELS: tuple[_Level, ...] = ("error", "warning", "hint")


def summary_of(report: Json) -> Json:
    """Returns the gateway's `state`, which is `ready` just when /ready is 200, and a `message`."""
    name, main = next(item for item in report["models"].items() if item[1]["is_default"])
    if report["draining"]:
        state, message = "stopping", "The gateway is stopping."
    elif report["pause"]:
        state, message = "paused", report["pause"]["message"]
    elif not report["ready"]:
        has_failed = main["state"] == "failed"
        state = "failed" if has_failed else "not ready"
        message = f"{name} cannot start." if has_failed else f"{name} has not generated yet."
    else:
        running, queued = report["running"], report["queued"]
        state, message = "ready", f"Requests: {running} running, {queued} waiting."
        if not (running or queued):
            is_loaded = any(model["state"] != "stopped" for model in report["models"].values())
            message = "It is idle." if is_loaded else "No model is loaded. A request loads one."
    return {"state": state, "message": message}


def advice_on(report: Json) -> list[Json]:
    """Returns what is wrong or unwise, each with its remedy, the most serious first."""
    found = sorted(dict.fromkeys(_findings(report)), key=lambda one: _LEVELS.index(one[0]))
    return [{"level": level, "message": message} for level, message in found]


def _findings(report: Json) -> Iterator[tuple[_Level, str]]:
    if report["config_error"]:
        yield "error", f"The last reload was refused: {report['config_error']}"
    for name, model in report["models"].items():
        if model["last_error"]:
            level: _Level = "error" if model["state"] in ("failed", "backoff") else "hint"
            yield level, f"Last error of {name}: {model['last_error']}"
        if model["engine_warning"]:
            yield "warning", model["engine_warning"]
        if model["cache_problem"]:
            yield "warning", f"{name}: {model['cache_problem']}"
        for warning in model["warnings"]:
            if warning != model["engine_warning"]:
                yield "hint", f"{name}: {warning}"
    for key in ("cache_warning", "journal_error"):
        if report[key]:
            yield "warning", report[key]
    for repeated in report["repeated_calls"]:
        yield "warning", repeated["message"]
