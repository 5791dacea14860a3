"""The warm cache: it keeps what the engine has read, so that no prompt is read twice.

A *state* is what the engine holds after reading a prompt. It lies in a slot, in RAM or on disk.
Read `placement.py` first, which decides how a request reaches its best state, and then `claim.py`,
which carries that out. The stores are in `file_stores.py` and `engine_ram.py`.

The cache only guesses. The engine compares the real tokens, so a wrong guess costs time and never
an answer. This package never changes a request's meaning, and knows nothing of HTTP or the queue.
"""
