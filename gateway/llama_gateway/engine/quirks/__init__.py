"""Works around the faults of some builds. Each file has the symptom of one, and its cure.

Read `repeated_embedding.py` first, which is the smallest whole example. A quirk goes by what
`engine/probe.py` has found, and never by a version number.
"""
