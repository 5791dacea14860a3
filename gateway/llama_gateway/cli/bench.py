"""The command `bench`."""

import json
from typing import Annotated, Any

import typer

from llama_gateway.cli import options
from llama_gateway.errors import GatewayError


def bench(
    model: options.Model = None,
    repeats: Annotated[int, typer.Option(min=1, help="Runs of each task.")] = 3,
    depth: Annotated[int, typer.Option(min=0, help="Tokens of context before each task.")] = 0,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Time ten tasks against any OpenAI-compatible server."""
    from rich.console import Console
    from rich.progress import track

    from llama_gateway.cli.remote import Remote
    from llama_gateway.cli.tables import print_table
    from llama_gateway.tuning.bench import Bench, Run, summarise
    from llama_gateway.tuning.power import find_power_source
    from llama_gateway.tuning.tasks import TASKS

    remote = Remote.find(url, api_key, config)
    model = model or _first_chat_model(remote.ask("/v1/models"))
    runs: dict[str, list[Run]] = {name: [] for name in TASKS}
    console = Console(stderr=True)
    with remote.client(timeout=3600) as client:
        runner = Bench(client, model, find_power_source() if remote.is_local else None)
        with console.status("Warming up"):
            runner.warm_up(depth)
        # Round by round, so that a change in the machine's speed falls on every task alike.
        for name in track([*TASKS] * repeats, "Measuring", console=console, transient=True):
            runs[name].append(runner.run(TASKS[name]))
    tasks = [summarise(name, of_task) for name, of_task in runs.items()]
    if as_json:
        print(
            json.dumps(
                {"model": model, "repeats": repeats, "depth": depth, "tasks": tasks}, indent=2
            )
        )
    else:
        print(f"{model} at {remote.url}: medians of {repeats}, at a depth of {depth} tokens")
        print_table(list(map(_row, tasks)))


def _first_chat_model(listing: Any) -> str:
    entries = listing.get("data") if isinstance(listing, dict) else None
    for entry in entries or ():
        if entry.get("kind", "chat") == "chat":
            return str(entry["id"])
    raise GatewayError("The server lists no chat model. Name one with --model.")


def _row(task: dict[str, Any]) -> dict[str, object]:
    per_watt = task["tokens_per_second_per_watt"]
    return {
        "task": task["name"],
        **{key: task[key] for key in ("predicted", "drafted", "accepted")},
        "rate": f"{task['acceptance_rate']:.0%}" if task["drafted"] else None,
        "tok/s": float(task["tokens_per_second"]),
        "spread": f"{task['spread']:.0%}",
        "prefill tok/s": round(task["prefill_tokens_per_second"]),
        "first token": f"{1000 * task['time_to_first_token']:.0f} ms",
        **({"tok/s/W": f"{per_watt:.3f}"} if per_watt else {}),
    }
