"""Model files: download, GGUF header, chat template and family."""
