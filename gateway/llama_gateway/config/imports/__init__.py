"""Other programs' configs, as ours."""
