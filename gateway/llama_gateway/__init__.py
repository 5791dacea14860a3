"""An OpenAI-compatible gateway for llama-server. The Python modules are internal."""
