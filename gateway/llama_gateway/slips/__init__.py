"""Recognises a model's slips in plain text: loops, and calls that were written as text.

Everything here is pure, and knows nothing of streams or engines. `pipeline/stages/` acts on what
is found, and `benchmarks/rescues.py` scores it on recorded replies. Read `loops.py` first.
"""
