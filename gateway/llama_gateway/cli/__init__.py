"""The command line. Each command imports what it needs when it runs, so that all start quickly."""

import sys

import typer

from llama_gateway.cli import bench, check, connect, init, pull, serve, service, status, tune
from llama_gateway.errors import GatewayError

app = typer.Typer(
    help="An OpenAI-compatible gateway that launches, supervises and shares llama-server.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,  # They would print variables, and so keys.
    rich_markup_mode=None,
)
for command in (
    serve.serve,
    init.init,
    check.check,
    pull.pull,
    tune.tune,
    service.service,
    status.status,
    connect.connect,
    bench.bench,
):
    app.command()(command)


def main() -> None:
    try:
        app(prog_name="llama-gateway")
    except GatewayError as error:
        sys.exit(f"error: {error}")
