"""Who runs, and which models are in memory. No I/O and no clock."""
