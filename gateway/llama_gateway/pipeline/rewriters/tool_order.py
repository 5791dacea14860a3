"""Keeps the tools, and the keys in their schemas, in the order in which the model has read them."""

from llama_gateway.conversations.memory import checksum_of
from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.rewriters.working_prompt import WorkingPrompt


def tools_mark(tools: list[Json]) -> int:
    """Returns a checksum that is the same for any order of the tools and their keys."""
    return checksum_of(sorted(map(checksum_of, tools))) if tools else 0


def keep_tool_order(working: WorkingPrompt) -> None:
    """Puts the prompt's tools into the order in which the model has read them."""
    read = working.memory.tools
    if read and tools_mark(read) == tools_mark(working.tools):
        working.tools = read
