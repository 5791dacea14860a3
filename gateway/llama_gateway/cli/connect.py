from enum import StrEnum
from typing import Annotated

import typer

from llama_gateway.cli import options
from llama_gateway.errors import GatewayError


class Client(StrEnum):
    CONTINUE = "continue"
    HERMES = "hermes"
    LIGHTRAG = "lightrag"
    CURL = "curl"


def connect(
    client: Annotated[Client, typer.Argument()],
    model: options.Model = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
) -> None:
    """Print a client's configuration for a running gateway."""
    from llama_gateway.cli import snippets
    from llama_gateway.cli.remote import Remote

    remote = Remote.find(url, api_key, config)
    entries = remote.ask("/v1/models").get("data", [])
    chats = [e for e in entries if e.get("kind") == "chat" and model in (None, e["id"])]
    if not chats:
        raise GatewayError(
            f"{remote.url} is no llama-gateway with a chat model {model or ''}".strip()
        )
    offer = snippets.Offer(remote, entries, chats[0])
    writers = {
        Client.CONTINUE: snippets.for_continue,
        Client.HERMES: snippets.for_hermes,
        Client.LIGHTRAG: snippets.for_lightrag,
        Client.CURL: snippets.for_curl,
    }
    print(writers[client](offer))
