"""What is known of each request: its record, the journal, the metrics and the log.

Read `records.py` first. This package never keeps a prompt or a reply, and no trouble in it may fail
a request.
"""
