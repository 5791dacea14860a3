"""The commands `pause` and `resume`."""

import getpass
from contextlib import suppress
from typing import Annotated

import typer

from llama_gateway.cli import options


def pause(
    duration: Annotated[
        str | None, typer.Option("--for", metavar="DURATION", help="Such as 45m or 2h.")
    ] = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
) -> None:
    """Save the conversations and free the GPU. Requests wait until the pause ends."""
    from llama_gateway.cli.remote import Remote

    asked = {"for": duration, "by": "the command line"}
    with suppress(KeyError, OSError, ImportError):  # A container's user may have no name.
        asked["by"] = getpass.getuser()
    remote = Remote.find(url, api_key, config, admin=True)
    paused = remote.ask("/admin/pause", asked, wait=None)["pause"]
    print(f"{paused['message']} The GPU is free." if paused else "The pause has ended already.")


def resume(
    url: options.Url = None, api_key: options.ApiKey = None, config: options.Config = None
) -> None:
    """End a pause. The models that were loaded load again."""
    from llama_gateway.cli.remote import Remote

    paused = Remote.find(url, api_key, config, admin=True).ask("/admin/resume", {})["pause"]
    print(paused["message"] if paused else "The gateway is not paused any more.")
