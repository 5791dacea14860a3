"""Translates each API's requests and replies. Inside the gateway, all are OpenAI chat requests.

Read `base.py` first, and then `anthropic.py` as an example. This package does no I/O, and knows
nothing of models or modes.
"""
