"""The HTTP server: who may call, the routes, and the dashboard's files.

Read `calls.py` first, which every request to a model passes. This package decides nothing about a
prompt or a model. It hands each request to `pipeline/`, and never talks to an engine.
"""
