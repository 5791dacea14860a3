"""Turns the request that came into the request that is sent: mode, sampling, limits and repairs.

Read `shape.py` first. Everything here is a pure function of one request and its model. It remembers
no earlier request, and never asks the engine.
"""
