"""Measuring a server, and searching for its fastest launch."""
