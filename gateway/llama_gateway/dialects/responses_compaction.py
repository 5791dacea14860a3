"""Compaction in the Responses API: the model writes a summary, which comes back as one item.

The item's `encrypted_content` is only that summary in Base64, so it needs no stored state.
"""

import base64
import time
from typing import Any

from llama_gateway.dialects.blocks import Block
from llama_gateway.dialects.responses_writer import ResponsesWriter
from llama_gateway.dialects.wire import Json
from llama_gateway.errors import EngineFault, InvalidRequest

TRIGGER = {"type": "compaction_trigger"}
INSTRUCTION = (
    "The conversation above is about to be replaced by a summary. Write that summary now, for "
    "yourself: the user's goals and constraints, what has been done and found, the exact names of "
    "files and values that matter, and what is left to do. Write only the summary."
)
_PREFIX = "summary-1:"
_KEPT_ROLES = ("user", "system", "developer")


def has_trigger(items: Any) -> bool:
    """Tells whether a request's input ends in the item that asks for a compaction."""
    is_list = isinstance(items, list) and items and isinstance(items[-1], dict)
    return bool(is_list) and items[-1].get("type") == TRIGGER["type"]


def since_compaction(items: list[Json]) -> list[tuple[int, Json]]:
    """Returns the items with their places, less the model's work that a summary has replaced."""
    last = max((n for n, item in enumerate(items) if item.get("type") == "compaction"), default=0)
    return [
        (n, item)
        for n, item in enumerate(items)
        if n >= last or item.get("role") in _KEPT_ROLES or isinstance(item.get("tools"), list)
    ]


def summary_message(item: Json, param: str) -> Json:
    """Returns the message that gives the model a compaction item's summary."""
    content = str(item.get("encrypted_content"))
    try:
        if content.startswith(_PREFIX):
            summary = base64.b64decode(content.removeprefix(_PREFIX), validate=True).decode()
            return {"role": "user", "content": f"[Summary of the conversation so far]\n{summary}"}
    except ValueError:
        pass
    problem = "This compaction item was not made by this gateway. Send the conversation itself."
    raise InvalidRequest(problem, param=param)


class CompactingWriter(ResponsesWriter):
    """Writes an ordinary response, or the compaction item if the input ends in the trigger."""

    _is_compaction = False

    def learn(self, request: Json) -> None:
        super().learn(request)
        self._is_compaction = has_trigger(request.get("input"))

    def open(self, block: Block) -> bytes:
        return b"" if self._is_compaction else super().open(block)

    def extend(self, block: Block, piece: str) -> bytes:
        return b"" if self._is_compaction else super().extend(block, piece)

    def close(self, block: Block) -> bytes:
        return b"" if self._is_compaction else super().close(block)

    def finish(self) -> bytes:
        stages = ("added", "done") if self._is_compaction else ()
        events = (
            self._emit(f"output_item.{s}", output_index=0, item=self._summary()) for s in stages
        )
        return b"".join(events) + super().finish()

    def output(self) -> list[Json]:
        return [self._summary()] if self._is_compaction else super().output()

    def _summary(self) -> Json:
        if not (
            text := "".join(block.text for block in self.blocks if block.kind == "text").strip()
        ):
            raise EngineFault("The model wrote no summary, so nothing was compacted. Try again.")
        content = _PREFIX + base64.b64encode(text.encode()).decode()
        return {"id": f"cmp_{self.id}0", "type": "compaction", "encrypted_content": content}


class CompactedWriter(CompactingWriter):
    """Writes the reply of `/responses/compact`, whose output is the next request's input."""

    def learn(self, request: Json) -> None:
        super().learn(request)
        self._kept = [
            {"type": "message", **item, "content": _as_parts(item.get("content"))}
            for item in request["input"]
            if item.get("role") in _KEPT_ROLES
        ]

    def result(self) -> Json:
        response = super().result()
        kept = [
            {"id": f"msg_{self.id}{n}", "status": "completed"} | m
            for n, m in enumerate(self._kept, 1)
        ]
        return {
            "id": response["id"],
            "object": "response.compaction",
            "created_at": int(time.time()),
            "output": [*kept, *response["output"]],
            "usage": response["usage"],
        }


def _as_parts(content: object) -> object:
    return [{"type": "input_text", "text": content}] if isinstance(content, str) else content
