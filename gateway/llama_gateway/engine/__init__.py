"""The llama-server program: install, hardware, launch plan, process and failures."""
