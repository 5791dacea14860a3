"""Model files: finding and downloading them, and reading their header, template and family.

Read `profile.py` first, which gathers all that a model's files say. This package never runs an
engine, and knows nothing of requests.
"""
