"""Keeps the tools, and the keys in their schemas, in the order in which the model has read them."""

from llama_gateway.conversations.memory import checksum_of
from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.rewriters.draft import PromptDraft


def tools_mark(tools: list[Json]) -> int:
    """Returns a checksum that is the same for any order of the tools and their keys."""
    return checksum_of(sorted(map(checksum_of, tools))) if tools else 0


def keep_tool_order(draft: PromptDraft) -> None:
    """Puts the draft's tools into the order in which the model has read them."""
    read = draft.memory.tools
    if read and tools_mark(read) == tools_mark(draft.tools):
        draft.tools = read
