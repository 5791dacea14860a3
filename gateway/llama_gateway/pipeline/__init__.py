"""The path of one request, from the name of its model to its last token.

Read `service.py` first, and then `generation.py`. This package knows nothing of HTTP, and reaches
an engine only through a lease from `pool/`.
"""
