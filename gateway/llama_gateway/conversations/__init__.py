"""Which conversation a request belongs to, and how it differs from that conversation's last.

Read `index.py` first. This package knows requests and their checksums. It never touches a slot, a
saved state or the engine.
"""
