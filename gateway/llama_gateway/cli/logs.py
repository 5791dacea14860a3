"""The command `logs`."""

from typing import Annotated
from urllib.parse import quote

import typer

from llama_gateway.cli import options
from llama_gateway.terminal import printable


def logs(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]")] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
) -> None:
    """Print an engine's last 1,000 lines. By default, those of the first model that is running."""
    from llama_gateway.cli.remote import Remote

    remote = Remote.find(url, api_key, config, admin=True)
    if not name:
        models = remote.ask("/admin/status")["models"]
        name = min(models, key=lambda model: models[model]["state"] == "stopped")
    for line in remote.ask(f"/admin/models/{quote(name, safe='')}/logs")["lines"]:
        print(printable(line))
