"""The models of a running gateway, and the requests that wait for them.

Read `pool.py` first, and then `lease.py`. This package carries out what `scheduling/` decides. It
never looks inside a request.
"""
