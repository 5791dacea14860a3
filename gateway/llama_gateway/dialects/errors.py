"""Errors on the wire."""

import re

from llama_gateway.dialects.wire import Json
from llama_gateway.errors import ApiError, ContextOverflow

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

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    503: "overloaded_error",
}


def safe_message(error: ApiError) -> str:
    """Returns an error's message without the words that Hermes would misread."""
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
    return {"type": "error", "error": fields, "request_id": None}


def ollama_error(error: ApiError) -> Json:
    return {"error": str(error)}
