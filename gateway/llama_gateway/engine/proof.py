"""What a child must do before it counts as ready, and what it turns out to be able to do."""

import base64
import math
import struct
import zlib
from contextlib import suppress

from llama_gateway.config.flags import number_of
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.link import Link
from llama_gateway.engine.memory import DEFAULT_UBATCH
from llama_gateway.engine.plan import Plan
from llama_gateway.errors import EngineRefusal

# The same one-token request twice aborts some builds, so the proof leaves no exact match behind.
_SHORT_ANSWER = {"n_predict": 4, "cache_prompt": False, "ignore_eos": True}
_SCREENSHOT_SIDE = 1024
_PIXELS_PER_TOKEN_SIDE = 32

Continuation = tuple[bool, bool, bool]
"""Whether thinking is on, and whether the reply so far has reasoning, and has content."""


async def prove_text(link: Link, plan: Plan) -> None:
    if plan.model.kind == "embedding":
        await link.work("/v1/embeddings", {"input": "proof"})
    elif plan.model.kind == "rerank":
        await link.work("/v1/rerank", {"query": "proof", "documents": ["proof"]})
    else:
        # A GPU takes its largest scratch buffers only when it meets a full micro-batch.
        full = number_of(plan.flags, "--ubatch-size", DEFAULT_UBATCH)
        words = min(full if plan.hardware.devices else 16, plan.context // 4)
        await link.work("/completion", {"prompt": "Go" + " a" * words, **_SHORT_ANSWER})


async def prove_vision(link: Link, context: int) -> None:
    side = min(_SCREENSHOT_SIDE, math.isqrt(context // 2) * _PIXELS_PER_TOKEN_SIDE)
    url = "data:image/png;base64," + base64.b64encode(grey_png(side)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    request = {"messages": [{"role": "user", "content": content}], **_SHORT_ANSWER}
    try:
        await link.work("/v1/chat/completions", request)
    except EngineRefusal as refusal:
        if refusal.status != 400:  # An image too large for a small context is no fault.
            raise


def grey_png(side: int) -> bytes:
    def chunk(body: bytes) -> bytes:
        return struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))

    shape = struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    rows = zlib.compress((b"\0" + b"\x80" * side) * side)
    return b"\x89PNG\r\n\x1a\n" + chunk(b"IHDR" + shape) + chunk(b"IDAT" + rows) + chunk(b"IEND")


async def find_continuations(link: Link) -> frozenset[Continuation]:
    """The kinds of half-written reply that this build and template can carry on."""
    found = set()
    question: Json = {"role": "user", "content": "question"}
    for thinking in (False, True):
        options = {"chat_template_kwargs": {"enable_thinking": thinking}}
        for thought, answer in (("", "answer"), ("thought", ""), ("thought", "answer")):
            reply = {"role": "assistant", "content": answer, "reasoning_content": thought}
            with suppress(EngineRefusal):
                start = await link.render({"messages": [question], **options})
                prompt = await link.render({"messages": [question, reply], **options})
                is_open = prompt.startswith(start) and prompt.endswith(answer or thought)
                if is_open and thought in prompt:
                    found.add((thinking, bool(thought), bool(answer)))
    return frozenset(found)
