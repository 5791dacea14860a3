"""Decides which requests run, and which models are in memory.

Read `scheduler.py` first. Nothing here does I/O or reads a clock, so any order of events can be
tested.
"""
