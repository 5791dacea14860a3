"""The settings, their file, and pasted llama-server flags.

Read `settings.py` first, which lists every key, and then `loading.py`. This package never runs an
engine, opens a model or uses the network.
"""
