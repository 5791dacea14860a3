"""The command `why`."""

import time
from typing import Annotated
from urllib.parse import urlencode

import typer

from llama_gateway.cli import options
from llama_gateway.errors import GatewayError
from llama_gateway.terminal import printable


def why(
    request_id: Annotated[str | None, typer.Argument(metavar="[REQUEST_ID]")] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
) -> None:
    """Show where a request's time went. By default, the slowest of the last hour."""
    from llama_gateway.cli.remote import Remote
    from llama_gateway.telemetry.explanation import explain

    remote = Remote.find(url, api_key, config, admin=True)
    query = {"id": request_id} if request_id else {"order": "slowest", "since": time.time() - 3600}
    if rows := remote.ask(f"/admin/requests?{urlencode({**query, 'limit': 1})}")["requests"]:
        print(printable(explain(rows[0])))
    elif flight := [r for r in remote.ask("/admin/status")["requests"] if r["id"] == request_id]:
        print(f"{request_id} is still {flight[0]['phase']}. `llama-gateway status` follows it.")
    elif request_id:
        raise GatewayError(
            f"No request {request_id!r} is known. Take its X-Request-Id, or the id in the log."
        )
    else:
        print("No request has ended in the last hour.")
