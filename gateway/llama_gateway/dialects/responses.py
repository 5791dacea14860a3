"""OpenAI's Responses API, carried over chat: the engine's own route ignores schemas and effort."""

import time
from typing import Any

import orjson

from llama_gateway.dialects.base import Dialect, Form
from llama_gateway.dialects.blocks import Block, BlockWriter
from llama_gateway.dialects.fields import (
    as_object,
    as_objects,
    as_text,
    function_tool,
    image_part,
    text_part,
    tool_call,
)
from llama_gateway.dialects.wire import Json, named_event
from llama_gateway.errors import InvalidRequest

_TRANSLATED = ("input", "instructions", "max_output_tokens", "text", "tools", "prompt", "n")
_ECHOED = ("instructions", "max_output_tokens", "metadata", "temperature", "top_p")
_STREAMS = {"thought": "reasoning_text", "text": "output_text", "call": "function_call_arguments"}
_ID_PREFIXES = {"thought": "rs", "text": "msg", "call": "fc"}


def read_request(body: Json) -> Json:
    for field in ("previous_response_id", "conversation"):
        if body.get(field):
            problem = "The gateway stores no responses. Send the whole conversation in `input`."
            raise InvalidRequest(problem, param=field)
    request = {key: value for key, value in body.items() if key not in _TRANSLATED}
    instructions = as_text(body.get("instructions"), "instructions", "")
    messages = request["messages"] = [{"role": "system", "content": instructions}] * bool(
        instructions
    )
    items = body.get("input")
    items = [{"role": "user", "content": items}] if isinstance(items, str) else items
    if not (items or instructions):
        raise InvalidRequest("`input` is required: a string, or an array of items.", param="input")
    for index, item in enumerate(as_objects(items, "input")):
        _add_item(messages, item, f"input[{index}]")
    if body.get("max_output_tokens") is not None:
        request["max_tokens"] = body["max_output_tokens"]
    if tools := as_objects(body.get("tools"), "tools"):
        request["tools"] = [tool for entry in tools for tool in _tools(entry)]
    if form := as_object(as_object(body.get("text"), "text").get("format"), "text.format"):
        has_schema = form.get("type") == "json_schema"
        request["response_format"] = (
            {"type": "json_schema", "json_schema": form} if has_schema else form
        )
    return request


def _tools(tool: Json) -> list[Json]:
    if tool.get("type") == "namespace":
        return [flat for inner in as_objects(tool.get("tools"), "tools") for flat in _tools(inner)]
    if tool.get("type") == "function" and "function" not in tool:
        return [function_tool(tool, tool.get("parameters") or {"type": "object"})]
    return [tool]


def _add_item(messages: list[Json], item: Json, param: str) -> None:
    kind = as_text(item.get("type"), f"{param}.type", "message")
    if kind == "message" and item.get("role") != "assistant":
        messages.append({"role": item.get("role"), "content": _parts(item.get("content"), param)})
    elif kind.endswith("_output"):
        output = item.get("output")
        content = _parts(output, param) if isinstance(output, str | list) else _dumped(output)
        messages.append({"role": "tool", "tool_call_id": item.get("call_id"), "content": content})
    elif kind == "item_reference":
        raise InvalidRequest("The gateway stores no items. Send the item itself.", param=param)
    else:
        # One assistant turn arrives as several items.
        if not messages or messages[-1]["role"] != "assistant":
            messages.append({"role": "assistant", "content": []})
        _add_to_turn(messages[-1], kind, item, param)


def _add_to_turn(turn: Json, kind: str, item: Json, param: str) -> None:
    if kind == "message":
        turn["content"] += _parts(item.get("content"), param)
    elif kind == "reasoning":
        parts = as_objects(item.get("content") or item.get("summary"), f"{param}.content")
        thought = "".join(as_text(part.get("text"), f"{param}.content", "") for part in parts)
        turn["reasoning_content"] = turn.get("reasoning_content", "") + thought
    elif "call_id" in item or kind == "function_call":
        arguments = item.get("arguments", _dumped({"input": item.get("input", item.get("action"))}))
        call = tool_call(item.get("call_id"), item.get("name", kind), arguments)
        turn.setdefault("tool_calls", []).append(call)
    else:
        turn["content"].append(item)


def _dumped(value: object) -> str:
    return orjson.dumps(value).decode()


def _parts(content: Any, param: str) -> list[Json]:
    if isinstance(content, str):
        return [text_part(content)]
    parts = []
    for part in as_objects(content, f"{param}.content"):
        if part.get("type") in ("input_text", "output_text"):
            parts.append(text_part(as_text(part.get("text"), f"{param}.content")))
        else:
            is_image = part.get("type") == "input_image"
            parts.append(image_part(part.get("image_url")) if is_image else part)
    return parts


class ResponsesWriter(BlockWriter):
    def __init__(self, request: Json, model: str) -> None:
        super().__init__(request, model)
        self._created = int(time.time())
        self._sequence = -1
        self._custom_tools = [
            tool.get("name") for tool in request.get("tools") or () if tool.get("type") == "custom"
        ]

    def start(self) -> bytes:
        response = self.result() | {"status": "in_progress", "usage": None}
        return self._emit("created", response=response) + self._emit(
            "in_progress", response=response
        )

    def open(self, block: Block) -> bytes:
        item = self._item(block) | {"status": "in_progress"}
        if block.kind == "call":
            return self._emit("output_item.added", output_index=block.index, item=item)
        added = self._emit(
            "output_item.added", output_index=block.index, item=item | {"content": []}
        )
        return added + self._emit_within(block, "content_part.added", part=item["content"][0])

    def extend(self, block: Block, piece: str) -> bytes:
        if block.name in self._custom_tools:  # Its text is inside JSON until the call is whole.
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
            events = self._emit_within(block, done, name=block.name, arguments=block.text)
        return events + self._emit("output_item.done", output_index=block.index, item=item)

    def finish(self) -> bytes:
        response = self.result()
        return self._emit(response["status"], response=response)

    def result(self) -> Json:
        is_cut = self.finish_reason == "length"
        return {
            "id": f"resp_{self.id}",
            "object": "response",
            "created_at": self._created,
            "model": self.model,
            "status": "incomplete" if is_cut else "completed",
            "incomplete_details": {"reason": "max_output_tokens"} if is_cut else None,
            "error": None,
            "output": list(map(self._item, self.blocks)),
            "tools": self.request.get("tools") or [],
            "tool_choice": self.request.get("tool_choice") or "auto",
            "parallel_tool_calls": bool(self.request.get("parallel_tool_calls")),
            **{key: self.request.get(key) for key in _ECHOED},
            "usage": {
                "input_tokens": self.prompt_tokens,
                "input_tokens_details": {"cached_tokens": self.cached_tokens},
                "output_tokens": self.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self._reasoning_tokens()},
                "total_tokens": self.prompt_tokens + self.output_tokens,
            },
        }

    def _reasoning_tokens(self) -> int:
        """The engine does not count them, but streams one piece for each."""
        return sum(len(block.pieces) for block in self.blocks if block.kind == "thought")

    def _item_id(self, block: Block) -> str:
        return f"{_ID_PREFIXES[block.kind]}_{self.id}{block.index}"

    def _item(self, block: Block) -> Json:
        item = {"id": self._item_id(block), "status": "completed"}
        if block.kind == "thought":
            part: Json = {"type": "reasoning_text", "text": block.text}
            return {**item, "type": "reasoning", "summary": [], "content": [part]}
        if block.kind == "text":
            part = {"type": "output_text", "text": block.text, "annotations": []}
            return {**item, "type": "message", "role": "assistant", "content": [part]}
        item |= {"call_id": block.call_id, "name": block.name}
        if block.name not in self._custom_tools:
            return {**item, "type": "function_call", "arguments": block.text}
        try:
            text = orjson.loads(block.text)["input"]
        except (ValueError, KeyError, TypeError):
            text = block.text
        return {**item, "type": "custom_tool_call", "input": text}

    def _emit_within(self, block: Block, event: str, /, **fields: object) -> bytes:
        place = {"item_id": self._item_id(block), "output_index": block.index, "content_index": 0}
        return self._emit(event, **place, **fields)

    def _emit(self, event: str, /, **fields: object) -> bytes:
        self._sequence += 1
        return named_event(f"response.{event}", {"sequence_number": self._sequence, **fields})


RESPONSES = Dialect(
    Form.CHAT, ResponsesWriter, read_request, prompt_field="input", is_engines_own=False
)
