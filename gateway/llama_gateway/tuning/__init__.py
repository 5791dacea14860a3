"""Measures a server's speed, and searches for a model's fastest launch.

Read `bench.py` first, and then `search.py`. This package never changes what a model answers: not
its quant, its context or its sampling.
"""
