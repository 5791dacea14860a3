"""One running llama-server."""
