"""Faults of some builds. Each file has the symptom of one, and the way around it."""
