"""Codex compacts a thread with no tools, which would change the whole prompt from its top."""

import re

import orjson

from llama_gateway.config.settings import ModelSettings, Settings
from llama_gateway.conversations.thread_tools import ThreadTools
from llama_gateway.pipeline.call import Call

# It stands in JSON, which may itself be a string inside JSON.
_COMPACTION = re.compile(rb'request_kind\\*"\s*:\s*\\*"compaction')


async def keep_threads_tools(
    call: Call, threads: ThreadTools, settings: Settings, model: ModelSettings
) -> None:
    """Remembers a thread's tools for its API key, and gives them to that thread's compaction."""
    options, headers = call.body.options, call.headers
    thread = (
        headers.get(b"thread-id") or options.get("prompt_cache_key") or headers.get(b"session-id")
    )
    if not thread:
        return
    # With one key there is nobody to keep apart, and the files of earlier releases stay valid.
    keys = (*settings.api_keys, *settings.admin_keys)
    is_shared = len({*(settings.api_keys or [""]), *keys}) > 1
    thread = [call.owner(keys), thread] if is_shared else thread
    if tools := options.get("tools"):
        threads.remember(thread, tools, may_write=model.warm_cache)
        return
    said = headers.get(b"x-codex-turn-metadata", b"") + orjson.dumps(options.get("client_metadata"))
    if _COMPACTION.search(said) and (tools := await threads.recall(thread)):
        call.body.added |= {"tools": tools, "tool_choice": "none"}
        call.record.adjust(
            {"tools-kept": "The thread's tools stay in the prompt, and none is called."}
        )
