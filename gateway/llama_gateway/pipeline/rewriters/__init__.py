"""Changes a chat request so that the model need not read its conversation again, one way to a file.

The client's meaning always wins, and a lost memory costs only reading. Nothing here talks to the
engine. Read `working_prompt.py` first, and then `rewriting.py` for the order.
"""
