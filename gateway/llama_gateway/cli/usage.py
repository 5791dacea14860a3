"""The command `usage`."""

import json
import time
from typing import Annotated

import typer

from llama_gateway.cli import options
from llama_gateway.errors import GatewayError


def usage(
    since: Annotated[str, typer.Option(metavar="DURATION", help="Such as 90m or 7d.")] = "24h",
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
    as_json: options.Json = False,
) -> None:
    """Show what each client cost, what was read again for it, and the remedy."""
    from llama_gateway.cli.remote import Remote
    from llama_gateway.cli.tables import print_table
    from llama_gateway.config.values import parse_seconds
    from llama_gateway.telemetry.explanation import duration_text

    try:
        start = max(time.time() - parse_seconds(since), 0)
    except ValueError as error:
        raise GatewayError(f"--since: {error}.") from None
    report = Remote.find(url, api_key, config, admin=True).ask(f"/admin/usage?since={start}")
    if as_json:
        print(json.dumps(report, indent=2))
        return
    if not (clients := report["clients"]):
        print(f"No request has ended in the last {since}.")
        return
    print_table(
        [
            {
                "client": account["client"],
                "requests": f"{account['requests']:,}",
                "read": f"{account['read']:,}",
                "read again": f"{account['reread']:,}",
                "written": f"{account['written']:,}",
                "engine time": duration_text(account["engine_seconds"]),
                "rescues": ", ".join(f"{n} {kind}" for kind, n in account["rescues"].items())
                or None,
            }
            for account in clients
        ]
    )
    for account in clients:
        if cause := account["costliest_cause"]:
            print(f"\n{account['client']}: {cause['tokens']:,} tokens by {cause['cache_reason']}.")
            print(f"Remedy: {cause['remedy']}")
