"""What a chat reply passes through between the engine and the client, one stage in each file.

A stage may change, hold back or add pieces of the reply, and may give a verdict on how it goes on.
It never talks to the engine or the client. Read `base.py` first, and then `chain.py` for the order.
"""
