"""The command `tune`."""

import json
import logging
import math
from typing import TYPE_CHECKING, Annotated

import typer

from llama_gateway.cli import options
from llama_gateway.errors import ConfigError, GatewayError

if TYPE_CHECKING:
    from llama_gateway.tuning.search import Search

_CHART_WIDTH = 24
_INTERRUPTED = 130
log = logging.getLogger(__name__)


def tune(
    model: options.Model = None,
    budget: Annotated[float, typer.Option(min=1, metavar="SECONDS")] = 1800,
    write: Annotated[bool, typer.Option("--write", help="Save a confirmed gain.")] = False,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Search for this machine's fastest launch settings."""
    import asyncio

    from llama_gateway.config.loading import ConfigSource
    from llama_gateway.config.recipes import recipes
    from llama_gateway.config.writing import rewrite_model
    from llama_gateway.shaping.names import resolve_target
    from llama_gateway.telemetry.logs import configure_logging
    from llama_gateway.tuning.knobs import as_config
    from llama_gateway.tuning.tuner import Tuner, other_engines

    configure_logging("text")
    source = ConfigSource.choose(config)
    settings = source.load().model_copy(update={"unknown_model": "error"})
    name = resolve_target(model, settings, "chat").model
    if write and source.file in recipes().values():
        raise ConfigError("--write needs a file of your own. Make one with `llama-gateway init`.")
    if others := other_engines():
        log.warning(
            "Another gateway or llama-server is running (pid %s). It holds memory and skews the "
            "results, so stop it or unload its models first.",
            ", ".join(map(str, others)),
        )
    tuner, status = Tuner(settings, name), 0
    try:
        asyncio.run(tuner.run(budget))
    except KeyboardInterrupt:
        status = _INTERRUPTED
    if not (search := tuner.search):
        raise GatewayError("Stopped before the first launch was ready. Give a larger --budget.")
    (_print_json if as_json else _print_text)(search)
    if write and search.gain and source.file:
        keys, flags = as_config(tuner.changes(search.best))
        if "--spec-type" in flags:  # Or it would read as drafting without MTP.
            keys["mtp"] = search.best["mtp"]
        backup = rewrite_model(source.file, name, keys, flags)
        log.info("Wrote %s. The old file is %s.", source.file, backup)
    raise typer.Exit(status)


def _print_json(search: "Search") -> None:
    trials = [
        vars(trial)
        | {"tokens_per_second": trial.tokens_per_second}
        | {"turn_seconds": trial.turn_seconds if trial.turn_seconds < math.inf else None}
        for trial in search.trials
    ]
    result = {key: getattr(search, key) for key in ("start", "best", "gain", "verdict")}
    print(json.dumps({"trials": trials, **result}, indent=2))


def _print_text(search: "Search") -> None:
    from llama_gateway.cli.tables import print_table

    quickest = min((trial.turn_seconds for trial in search.trials), default=0)
    print_table(
        [
            {
                "phase": trial.phase,
                **{knob: str(value) for knob, value in trial.settings.items()},
                "tok/s": trial.tokens_per_second,
                "prefill tok/s": trial.prefill_tokens_per_second,
                "overall speed": (
                    ("#" * round(_CHART_WIDTH * quickest / trial.turn_seconds)).ljust(
                        _CHART_WIDTH, "."
                    )
                    if trial.outcome == "measured"
                    else trial.outcome
                ),
            }
            for trial in search.trials
        ]
    )
    print(f"\n{search.verdict}")
    print("Best:", ", ".join(f"{knob}: {value}" for knob, value in search.best.items()))
