"""Errors on the wire, and the engine's errors in the gateway's terms."""

import re

from llama_gateway.dialects.wire import Json
from llama_gateway.errors import (
    ApiError,
    ContextOverflow,
    EngineFault,
    EngineRefusal,
    InvalidRequest,
)

# Hermes takes these for an overflow or a lost connection, whatever the status, and then
# compresses the conversation or sends it to a cloud model.
_MISREAD = {
    r"context[ _](length|size|window)|maximum context|slot context|n_ctx_slot": "context",
    r"max_tokens|max_model_len|token limit|maximum number of tokens": "output cap",
    r"too many tokens|(prompt|input) is too long|exceeds the limit": "over the cap",
    r"prompt length|input token|maximum model length|reduce the length": "size",
    r"timed out": "took too long",
    r"connection (refused|reset)|unexpected eof|peer closed connection": "no answer",
}
_MISREAD_PATTERNS = [(re.compile(words, re.IGNORECASE), safe) for words, safe in _MISREAD.items()]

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
_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def translate_refusal(refusal: EngineRefusal, context: int, prompt_field: str) -> ApiError:
    message, details = str(refusal), refusal.details
    if details.get("type") == "exceed_context_size_error":
        return ContextOverflow(context, details.get("n_prompt_tokens", 0), prompt_field)
    if match := re.search(r"input \((\d+) tokens\) is too large.*batch size: (\d+)", message):
        return ContextOverflow(int(match[2]), int(match[1]), prompt_field)
    if refusal.status == 501:
        return InvalidRequest(message, param="model", code="not_supported")
    # This one quotes the model's own output, which is no mistake of the client's.
    if not message.startswith("Failed to parse input"):
        for pattern, field in _CLIENT_MISTAKES:
            if pattern.search(message):
                return InvalidRequest(message[:1000], param=field)
    if 400 <= refusal.status < 500:
        return InvalidRequest(message[:1000])
    return EngineFault(f"The engine failed: {message[:1000]}")


def safe_message(error: ApiError) -> str:
    message = str(error)
    if not isinstance(error, ContextOverflow):
        for pattern, safe in _MISREAD_PATTERNS:
            message = pattern.sub(safe, message)
    return message


def openai_error(error: ApiError) -> Json:
    kind = "server_error" if error.status >= 500 else "invalid_request_error"
    if error.status == 401:
        kind = "authentication_error"
    fields = {"message": safe_message(error), "param": error.param, "code": error.code}
    return {"error": {"type": kind, **fields}}


def anthropic_error(error: ApiError) -> Json:
    fields = openai_error(error)["error"]
    general = "api_error" if error.status >= 500 else "invalid_request_error"
    fields["type"] = _ANTHROPIC_TYPES.get(error.status, general)
    if isinstance(error, ContextOverflow):  # Anthropic's clients compact on these words.
        fields["message"] = (
            f"prompt is too long: {error.tokens} tokens > {error.limit} maximum. {error}"
        )
    return {"type": "error", "error": fields}
