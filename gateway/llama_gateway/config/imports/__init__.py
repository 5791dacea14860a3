"""Turns other programs' configs into ours, for `init --from`.

Read `imported.py` first, which collects the models and whatever was left out. Nothing here runs a
command that it finds.
"""
