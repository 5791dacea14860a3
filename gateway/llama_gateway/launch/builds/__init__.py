"""Getting llama.cpp, and choosing among the builds that are installed."""
