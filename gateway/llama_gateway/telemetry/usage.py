"""Adds up the journal's rows into an account for each client."""

from collections import Counter, defaultdict
from collections.abc import Iterable

from llama_gateway.dialects.wire import Json
from llama_gateway.telemetry.remedies import BY_CACHE_REASON

_ENGINE_PHASES = ("restoring", "reading", "writing")


def accounts(rows: Iterable[Json]) -> list[Json]:
    """Returns each client's totals, the one that took most of the engine's time first."""
    totals: defaultdict[str, Counter[str]] = defaultdict(Counter)
    rescues: defaultdict[str, Counter[str]] = defaultdict(Counter)
    causes: defaultdict[str, Counter[str]] = defaultdict(Counter)
    for row in rows:
        client, tokens = row["client"], row["tokens"]
        totals[client].update(
            requests=1,
            read=tokens["prompt"] - tokens["cached"],
            reread=row["reread"],
            written=tokens["generated"],
            engine_seconds=sum(row["phases"][phase] for phase in _ENGINE_PHASES),
        )
        rescues[client].update(row.get("rescues", ()))
        if row["reread"]:
            causes[client][row["cache_reason"]] += row["reread"]
    described = [
        {
            "client": client,
            **total,
            "rescues": dict(rescues[client]),
            "costliest_cause": _costliest(causes[client]),
        }
        for client, total in totals.items()
    ]
    return sorted(described, key=lambda account: -account["engine_seconds"])


def _costliest(causes: Counter[str]) -> Json | None:
    if not causes:
        return None
    ((reason, tokens),) = causes.most_common(1)
    return {"cache_reason": reason, "tokens": tokens, "remedy": BY_CACHE_REASON.get(reason)}
