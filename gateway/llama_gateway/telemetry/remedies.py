"""What a user can do about each cause of a slow request."""

BY_CACHE_REASON = {
    "tools-changed": "Tools stand at the top of the prompt. Connect MCP servers before a session, "
    "and keep them as they are.",
    "system-changed": "Keep dates, git status and the like out of the system message, or put them "
    "in the newest turn.",
    "history-changed": "The client or the template rewrote an earlier turn. If it was thinking "
    "that went, set `chat_template_kwargs: {preserve_thinking: true}`.",
    "options-changed": "Keep `chat_template_kwargs` and `cache_prompt` the same in a conversation.",
    "evicted": "Raise `limits.warm_cache`, `limits.warm_cache_writes` or --cache-ram. The log says "
    "if saving fails.",
    "lost": "This happens once after a crash or a change of build. `status` has the last error.",
    "unexplained": "None is known. The gateway's log says if saving or restoring failed.",
}
BY_PHASE = {
    "queued": "Others were ahead of it. Give it a high priority, or batch work a low one.",
    "paused": "More urgent requests went first. Raise its priority, or set `preempt: false`.",
    "loading": "The model had to load. `pinned: true` or a larger `max_loaded` keeps it in.",
    "restoring": "It waited for the disk. Put `state_dir` on an SSD, or raise --cache-ram.",
    "reading": "The prompt was new. `llama-gateway tune` can find a quicker micro-batch.",
    "writing": "The reply was long. The `instruct` mode skips thinking, and `llama-gateway tune` "
    "can find quicker drafting.",
}
