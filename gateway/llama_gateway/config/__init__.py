"""Settings, their file, and pasted llama-server flags."""
