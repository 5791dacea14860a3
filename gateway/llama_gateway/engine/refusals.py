"""The engine's errors in the gateway's terms. Only the client uses this."""

import re

from llama_gateway.errors import (
    ApiError,
    ContextOverflow,
    EngineFault,
    EngineRefusal,
    InvalidRequest,
    SchemaRefused,
)

# The engine answers 500 to many of its client's mistakes.
_CLIENT_MISTAKES = [
    (re.compile(words, re.IGNORECASE), field)
    for words, field in [
        (r"Failed to parse tools|tool_choice", "tools"),
        (r"schema|response_format", "response_format"),
        (r"grammar", "grammar"),
        (r"image|audio|Failed to parse messages|tool call arguments|Jinja|\brole\b", "messages"),
        (r"n_cmpl", "n"),
        (r"logprobs", "logprobs"),
        (r"\"input\"|input content|documents", "input"),
        (r"\"prompt\"|'prompt'|prompt contains|empty prompt", "prompt"),
        (r"json\.exception|must be|cannot be|Unsupported param|is required|Missing", None),
    ]
]
_SCHEMA_FAULT = re.compile(r"schema|parser generation failed: \[json")


def translate_refusal(refusal: EngineRefusal, context: int) -> ApiError:
    message, details = str(refusal), refusal.details
    if details.get("type") == "exceed_context_size_error":
        return ContextOverflow(context, details.get("n_prompt_tokens", 0))
    if match := re.search(r"input \((\d+) tokens\) is too large.*batch size: (\d+)", message):
        return ContextOverflow(int(match[2]), int(match[1]))
    if refusal.status == 501:
        return InvalidRequest(message, param="model", code="not_supported")
    mistake = SchemaRefused if _SCHEMA_FAULT.search(message) else InvalidRequest
    # This one quotes the model's own output, which is no mistake of the client's.
    if not message.startswith("Failed to parse input"):
        for pattern, field in _CLIENT_MISTAKES:
            if pattern.search(message):
                return mistake(message[:1000], param=field)
    if 400 <= refusal.status < 500:
        return mistake(message[:1000])
    return EngineFault(f"The engine failed: {message[:1000]}")
