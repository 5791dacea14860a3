"""Installs llama.cpp, and chooses among the builds that are installed.

Read `finding.py` first. Everything here blocks, so none of it may run on the event loop. It never
loads a model.
"""
