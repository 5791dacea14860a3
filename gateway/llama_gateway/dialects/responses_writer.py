"""Writes a reply in the form of OpenAI's Responses API."""

import time

from llama_gateway.dialects.blocks import Block, BlockWriter
from llama_gateway.dialects.custom_calls import free_text
from llama_gateway.dialects.responses_tools import ToolTable
from llama_gateway.dialects.wire import Json, named_event

_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")
_ECHOED_IF_GIVEN = ("previous_response_id", "store")
_STREAMS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}


class ResponsesWriter(BlockWriter):
    def __init__(self, request: Json, model: str) -> None:
        super().__init__(request, model)
        self._created = int(time.time())
        self._sequence = -1
        extras = {"prompt_progress": "return_progress", "timings": "timings_per_token"}
        self._asked_extras = [key for key, field in extras.items() if request.get(field)]
        self._tools = ToolTable()
        self._extras: Json = {}
        """The engine's own fields, for the events of the present chunk."""

    def learn(self, request: Json) -> None:
        self._tools = ToolTable.of(request)

    def idle(self) -> bytes:
        return self.begun() or self._emit("in_progress", response=self._unfinished())

    def event(self, chunk: Json) -> bytes:
        self._extras = {key: chunk[key] for key in self._asked_extras if key in chunk}
        events = super().event(chunk)
        if "prompt_progress" in self._extras and not events:
            events = self.idle()
        self._extras = {}
        return events

    def start(self) -> bytes:
        extras, self._extras = self._extras, {}
        created = self._emit("created", response=self._unfinished())
        return created + self._emit("in_progress", response=self._unfinished(), **extras)

    def _unfinished(self) -> Json:
        return self._envelope() | {"status": "in_progress", "output": [], "usage": None}

    def open(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._emit("output_item.added", output_index=block.index, item=item)
        added = self._emit(
            "output_item.added", output_index=block.index, item=item | {"content": []}
        )
        return added + self._emit_within(block, "content_part.added", part=item["content"][0])

    def extend(self, block: Block, piece: str) -> bytes:
        if self._tools.find(
            block.name
        ).is_custom:  # Its text is inside JSON until the call is whole.
            return b""
        return self._emit_within(block, f"{_STREAMS[block.kind]}.delta", delta=piece, logprobs=[])

    def close(self, block: Block) -> bytes:
        item, done = self._item(block), f"{_STREAMS[block.kind]}.done"
        if block.kind != "call":
            events = self._emit_within(block, done, text=block.text, logprobs=[])
            events += self._emit_within(block, "content_part.done", part=item["content"][0])
        elif "input" in item:
            events = self._emit_within(block, "custom_tool_call_input.done", input=item["input"])
        else:
            events = self._emit_within(block, done, name=item["name"], arguments=block.text)
        return events + self._emit("output_item.done", output_index=block.index, item=item)

    def finish(self) -> bytes:
        response = self.result()
        return self._emit(response["status"], response=response, timings=self.timings)

    def result(self) -> Json:
        is_cut = self.finish_reason == "length"
        return self._envelope() | {
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "output": self.output(),
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {
                    "cached_tokens": self.cached_tokens,
                    "cache_write_tokens": 0,
                },
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            },
        }

    def output(self) -> list[Json]:
        return list(map(self._item, self.blocks))

    def _envelope(self) -> Json:
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "incomplete_details": None,
            "error": None,
            "tools": self.request.get("tools") or [],
            "tool_choice": self.request.get("tool_choice") or "auto",
            "parallel_tool_calls": bool(self.request.get("parallel_tool_calls")),
            **{key: self.request.get(key) for key in _ECHOED},
            **{key: self.request[key] for key in _ECHOED_IF_GIVEN if key in self.request},
        }

    def _reasoning_tokens(self) -> int:
        """The engine does not count them, but streams one piece for each."""
        return sum(len(block.pieces) for block in self.blocks if block.kind == "thought")

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id}{block.index}"

    def _item(self, block: Block) -> Json:
        is_cut = self.finish_reason == "length" and block is self.blocks[-1]
        item = {"id": self._item_id(block), "status": "incomplete" if is_cut else "completed"}
        if block.kind == "thought":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return {**item, "type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            return {**item, "type": "message", "role": "assistant", "content": [part]}
        tool = self._tools.find(block.name)
        item |= {"call_id": block.call_id, "name": tool.name}
        if tool.namespace:
            item["namespace"] = tool.namespace
        if tool.is_custom:
            return {**item, "type": "custom_tool_call", "input": free_text(block.text)}
        return {**item, "type": "function_call", "arguments": block.text}

    def _emit_within(self, block: Block, event: str, /, **fields: object) -> bytes:
        place = {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}
        return self._emit(event, **place, **fields)

    def _emit(self, event: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return named_event(
            f"response.{event}", {"sequence_number": self._sequence, **self._extras, **fields}
        )
