import time
from datetime import datetime
from typing import Annotated, Any
from urllib.parse import urlencode

import typer

from llama_gateway.cli import options
from llama_gateway.errors import GatewayError
from llama_gateway.telemetry.remedies import BY_CACHE_REASON, BY_PHASE
from llama_gateway.terminal import printable


def why(
    request_id: Annotated[str | None, typer.Argument(metavar="[REQUEST_ID]")] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
) -> None:
    """Show where a request's time went. By default, the slowest of the last hour."""
    from llama_gateway.cli.remote import Remote

    remote = Remote.find(url, api_key, config, admin=True)
    query = {"id": request_id} if request_id else {"order": "slowest", "since": time.time() - 3600}
    if rows := remote.ask(f"/admin/requests?{urlencode({**query, 'limit': 1})}")["requests"]:
        print(printable(_explain(rows[0])))
    elif flight := [r for r in remote.ask("/admin/status")["requests"] if r["id"] == request_id]:
        print(f"{request_id} is still {flight[0]['phase']}. `llama-gateway status` follows it.")
    elif request_id:
        raise GatewayError(
            f"No request {request_id!r} is known. Take its X-Request-Id, or the id in the log."
        )
    else:
        print("No request has ended in the last hour.")


def _explain(row: dict[str, Any]) -> str:
    from llama_gateway.cli.tables import duration_text
    from llama_gateway.telemetry.records import RESCUES

    tokens, phases = row["tokens"], row["phases"]
    when = f"{datetime.fromtimestamp(row['time']).astimezone():%Y-%m-%d %H:%M:%S}"
    target = f" to {row['model']}" if row["model"] else ""
    took = duration_text(row["duration"])
    lines = [f"{row['id']}: {row['client']}{target} on {row['route']} at {when} took {took}"]
    work = {
        "reading": (tokens["prompt"] - tokens["cached"], row["read_per_second"]),
        "writing": (tokens["generated"], row["tokens_per_second"]),
    }
    for phase, seconds in phases.items():
        count, speed = work.get(phase, (0, None))
        if seconds >= 0.005 or count:
            rate = f" at {speed:,.0f} a second" if speed else ""
            lines.append(
                f"  {phase:10}{duration_text(seconds):>8}"
                + (f"  {count:,} tokens{rate}" if count else "")
            )
    if row["cache_reason"]:
        lines.append(f"Cache: {row['cache_reason']}: {row['cache_detail']}")
    for kind in row.get("rescues", ()):
        outcome = " That did not help." if kind in row["failed_rescues"] else ""
        lines.append(f"Rescue: {kind}: {RESCUES[kind]}{outcome}")
    if repeated := row.get("repeated_call"):
        lines.append(
            f"The agent has called {repeated['tool']} {repeated['count']} times with the same "
            "arguments and the same result. It may be stuck: look at its session."
        )
    if row["error"]:
        return "\n".join(
            [*lines, f"It failed with {row['status']} {row['error']}: {row['message']}"]
        )
    if row["status"] != 200:
        lines.append("Its client left before the end. Raise that client's time-out.")
    remedies = [BY_CACHE_REASON.get(row["cache_reason"])] if row["reread"] else []
    if (longest := max(phases, key=phases.get)) != "reading" or not row["reread"]:
        remedies += [BY_PHASE[longest]] if phases[longest] >= 1 else []
    return "\n".join([*lines, *(f"Remedy: {remedy}" for remedy in remedies if remedy)])
