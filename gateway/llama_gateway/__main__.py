"""Runs the command line, for `python -m llama_gateway`."""

from llama_gateway.cli import main

main()
