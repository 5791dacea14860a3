"""Ollama's replies: one JSON object, or one on each line."""

import time
from abc import abstractmethod
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any

import orjson

from llama_gateway.dialects.blocks import Block, BlockWriter
from llama_gateway.dialects.wire import Json, json_line


class OllamaWriter(BlockWriter):
    media_type = b"application/x-ndjson"
    comment = b""

    def __init__(self, request: Json, model: str) -> None:
        super().__init__(request, model)
        self._began = time.monotonic_ns()

    @abstractmethod
    def _said(self, text: str, more: Json) -> Json: ...

    def line(self, text: str = "", done_reason: str | None = None, **more: Any) -> Json:
        said = self._said(text, {key: value for key, value in more.items() if value})
        ending = {"done": True, "done_reason": done_reason} if done_reason else {"done": False}
        return {"model": self.model, "created_at": datetime.now(UTC).isoformat(), **said, **ending}

    def idle(self) -> bytes:
        return json_line(self.line())

    def event(self, chunk: Json) -> bytes:
        for choice in chunk["choices"]:
            choice.setdefault("delta", {"content": choice.get("text")})  # Of a raw prompt.
        return super().event(chunk)

    def start(self) -> bytes:
        return b""

    def open(self, block: Block) -> bytes:
        return b""

    def extend(self, block: Block, piece: str) -> bytes:
        if block.kind == "call":
            return b""
        return json_line(self.line(piece) if block.kind == "text" else self.line(thinking=piece))

    def close(self, block: Block) -> bytes:
        return json_line(self.line(tool_calls=calls)) if (calls := self._calls([block])) else b""

    def finish(self) -> bytes:
        return json_line(self._last())

    def result(self) -> Json:
        text, thought = (
            "".join(block.text for block in self.blocks if block.kind == kind)
            for kind in ("text", "thought")
        )
        return self._last(text, thinking=thought, tool_calls=self._calls(self.blocks))

    def _calls(self, blocks: list[Block]) -> list[Json]:
        calls, every = [], [block for block in self.blocks if block.kind == "call"]
        for block in blocks:
            if block.kind == "call":
                with suppress(orjson.JSONDecodeError):  # One that was cut short must not be run.
                    function = {"name": block.name, "arguments": orjson.loads(block.text or "{}")}
                    function["index"] = every.index(block)
                    calls.append({"id": block.call_id, "function": function})
        return calls

    def _last(self, text: str = "", **more: Any) -> Json:
        total, timing = time.monotonic_ns() - self._began, self.timings.get
        reading, writing = (int(1e6 * timing(key, 0)) for key in ("prompt_ms", "predicted_ms"))
        return self.line(text, "length" if self.finish_reason == "length" else "stop", **more) | {
            "total_duration": total,
            "load_duration": max(total - reading - writing, 0),
            "prompt_eval_count": self.prompt_tokens,
            "prompt_eval_duration": reading,
            "eval_count": self.output_tokens,
            "eval_duration": writing,
        }


class ChatWriter(OllamaWriter):
    def _said(self, text: str, more: Json) -> Json:
        return {"message": {"role": "assistant", "content": text, **more}}


class GenerateWriter(OllamaWriter):
    def _said(self, text: str, more: Json) -> Json:
        return {"response": text, **more}
