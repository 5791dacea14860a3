"""JSON and server-sent events, in and out."""

import gc
import json
import re
from typing import Any

import orjson

from llama_gateway.errors import InvalidRequest

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
KEEP_ALIVE = b": keep-alive\n\n"  # Not `: ping`, which makes Continue drop the rest of a read.
_SURROGATE = re.compile("[\ud800-\udfff]")


def data_event(payload: Json) -> bytes:
    return b"data: %b\n\n" % orjson.dumps(payload)


def json_line(payload: Json) -> bytes:
    return orjson.dumps(payload, option=orjson.OPT_APPEND_NEWLINE)


def named_event(name: str, payload: Json) -> bytes:
    return b"event: %b\n%b" % (name.encode(), data_event({"type": name, **payload}))


class EventParser:
    """Gives the payloads of an engine's stream, however its bytes were cut into reads."""

    def __init__(self) -> None:
        self._unfinished = b""
        self.done = False

    def feed(self, data: bytes) -> list[Json]:
        *lines, self._unfinished = (self._unfinished + data).split(b"\n")
        events = []
        for line in filter(None, lines):
            if line.startswith(b"data:"):
                if line.startswith((b"data: [DONE]", b"data:[DONE]")):
                    self.done = True
                else:
                    events.append(_payload(line[5:]))
            elif line.startswith(b"error:"):  # How older builds report a failure.
                events.append({"error": _payload(line[6:])})
        return events


def _payload(text: bytes) -> Json:
    try:
        payload = orjson.loads(text)
    except orjson.JSONDecodeError:
        payload = None
    if isinstance(payload, dict):
        return payload
    return {"error": {"code": 500, "message": "The engine sent an event that is not JSON."}}


def parse_body(raw: bytes, max_depth: int) -> tuple[Json, list[str]]:
    """The request's JSON object, and the codes of the repairs that it took to read it."""
    repairs = []
    try:
        body = orjson.loads(raw)
    except orjson.JSONDecodeError as error:
        body = _parse_leniently(raw, error, max_depth)
        repairs.append("text-encoding")
    if not isinstance(body, dict):
        raise InvalidRequest("The body must be a JSON object.", code="invalid_json")
    if _is_deeper(body, max_depth):
        raise _too_deep(max_depth)
    return body, repairs


def _parse_leniently(raw: bytes, error: orjson.JSONDecodeError, max_depth: int) -> Any:
    """JavaScript clients cut text inside an emoji, and Windows files start with a BOM."""
    try:
        text = json.dumps(json.loads(raw), ensure_ascii=False)
        return orjson.loads(_SURROGATE.sub("\ufffd", text))
    except RecursionError:
        raise _too_deep(max_depth) from None
    except ValueError:
        raise InvalidRequest(f"The body is not valid JSON: {error}.", code="invalid_json") from None


def _is_deeper(body: Json, max_depth: int) -> bool:
    level: list[Any] = [body]
    for _ in range(max_depth):
        # The members of all containers in one call, at a tenth of the cost of a loop.
        if not (level := gc.get_referents(*level)):
            return False
    return any(isinstance(member, dict | list) for member in level)


def _too_deep(max_depth: int) -> InvalidRequest:
    return InvalidRequest(
        f"The JSON nests more than {max_depth} levels deep (`limits.json_depth`). Flatten it.",
        code="json_too_deep",
    )
