"""Reads the journal as a query string asks: one page of it, or each client's totals."""

import math
import time
from collections.abc import Mapping

from llama_gateway.config.values import DAY
from llama_gateway.dialects.wire import Json
from llama_gateway.errors import InvalidRequest
from llama_gateway.telemetry.explanation import explain
from llama_gateway.telemetry.journal import Journal
from llama_gateway.telemetry.journal_file import FILTERS, Query
from llama_gateway.telemetry.usage import accounts
from llama_gateway.threads import in_thread

_LARGEST_PAGE = 1000


async def page_of_requests(journal: Journal, asked: Mapping[str, str]) -> Json:
    """Returns the rows that a query string asks for, and where the next page begins."""
    equal: dict[str, object] = {key: asked[key] for key in FILTERS if key in asked}
    if "status" in asked:
        equal["status"] = int(_number(asked, "status", 0, 999))
    if asked.get("order", "newest") not in ("newest", "slowest"):
        raise InvalidRequest("`order` must be newest or slowest.", param="order")
    query = Query(
        equal,
        since=_number(asked, "since", 0, math.inf),
        before=_number(asked, "before", math.inf, math.inf),
        limit=max(int(_number(asked, "limit", Query.limit, _LARGEST_PAGE)), 1),
        slowest_first=asked.get("order") == "slowest",
        needs_model=asked.get("has_model") == "true",
    )
    rows = await in_thread(lambda: journal.read(query))
    if asked.get("why") == "true":
        rows = [row | {"why": explain(row)} for row in rows]
    has_more = len(rows) == query.limit and not query.slowest_first
    return {"requests": rows, "next": rows[-1]["ended"] if has_more else None}


async def usage_since(journal: Journal, asked: Mapping[str, str]) -> Json:
    """Returns each client's account since the time that a query string gives."""
    since = _number(asked, "since", time.time() - DAY, math.inf)
    return {"since": since, "clients": await in_thread(lambda: accounts(journal.rows_since(since)))}


def _number(asked: Mapping[str, str], key: str, default: float, most: float) -> float:
    try:
        if 0 <= (number := float(asked.get(key, default))) <= most:
            return number
    except ValueError:
        pass
    bound = "0 or more" if most == math.inf else f"from 0 to {most}"
    raise InvalidRequest(f"`{key}` must be a number, {bound}.", param=key)
