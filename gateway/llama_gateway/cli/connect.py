"""The command `connect`."""

import sys
from enum import StrEnum
from typing import Annotated

import typer

from llama_gateway.cli import options


class Client(StrEnum):
    CONTINUE = "continue"
    HERMES = "hermes"
    LIGHTRAG = "lightrag"
    CURL = "curl"
    CLAUDE = "claude"
    CODEX = "codex"
    OPENCODE = "opencode"
    QWEN = "qwen"
    PI = "pi"
    AIDER = "aider"
    CLINE = "cline"
    OPENAI = "openai"


def connect(
    client: Annotated[Client, typer.Argument()],
    model: options.Model = None,
    url: options.Url = None,
    api_key: options.ApiKey = None,
    config: options.Config = None,
) -> None:
    """Print a client's configuration for a running gateway."""
    from llama_gateway.cli import snippets
    from llama_gateway.cli.agents import AGENTS
    from llama_gateway.cli.remote import Remote

    offer = snippets.Offer.of(Remote.find(url, api_key, config), model)
    if agent := AGENTS.get(client):
        if warning := agent.context_warning(offer.context):
            print(f"warning: {warning}", file=sys.stderr)
        print(agent.set_up(offer).text)
        return
    writers = {
        Client.CONTINUE: snippets.for_continue,
        Client.HERMES: snippets.for_hermes,
        Client.LIGHTRAG: snippets.for_lightrag,
        Client.CURL: snippets.for_curl,
        Client.AIDER: snippets.for_aider,
        Client.CLINE: snippets.for_cline,
        Client.OPENAI: snippets.for_openai,
    }
    print(writers[client](offer))
