"""What a child must do before it counts as ready, and what it turns out to be able to do."""

import base64
import io
import math
from contextlib import suppress

from llama_gateway.config.flags import number_of
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.client import EngineClient
from llama_gateway.errors import EngineFault, EngineRefusal, InvalidRequest
from llama_gateway.launch.memory import DEFAULT_UBATCH
from llama_gateway.launch.plan import Plan

# The same one-token request twice aborts some builds, so the proof leaves no exact match behind.
_SHORT_ANSWER = {"n_predict": 4, "cache_prompt": False, "ignore_eos": True}
_SCREENSHOT_SIDE = 1024
_PIXELS_PER_TOKEN_SIDE = 32

Continuation = tuple[bool, bool, bool]
"""Whether thinking is on, and whether the reply so far has reasoning, and has content."""


async def prove(client: EngineClient, plan: Plan) -> frozenset[Continuation]:
    sees_images = await client.sees_images()
    if plan.model.kind == "embedding":
        await client.embed({"input": "proof"})
    elif plan.model.kind == "rerank":
        await client.rerank({"query": "proof", "documents": ["proof"]})
    else:
        await _prove_text(client, plan)
        if plan.profile.projector and sees_images:
            await _prove_vision(client)
        return await _find_continuations(client)
    return frozenset()


async def _prove_text(client: EngineClient, plan: Plan) -> None:
    # A GPU takes its largest scratch buffers only when it meets a full micro-batch.
    full = number_of(plan.flags, "--ubatch-size", DEFAULT_UBATCH)
    words = min(full if plan.hardware.devices else 16, client.context // 4)
    await client.complete(Form.NATIVE, {"prompt": "Go" + " a" * words, **_SHORT_ANSWER})


async def _prove_vision(client: EngineClient) -> None:
    side = min(_SCREENSHOT_SIDE, math.isqrt(client.context // 2) * _PIXELS_PER_TOKEN_SIDE)
    url = "data:image/png;base64," + base64.b64encode(grey_png(side)).decode()
    content = [{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": "What?"}]
    request = {"messages": [{"role": "user", "content": content}], **_SHORT_ANSWER}
    try:
        await client.complete(Form.CHAT, request, has_images=True)
    except InvalidRequest as error:
        # An image too large for a small context is no fault.
        if not (isinstance(error.__cause__, EngineRefusal) and error.__cause__.status == 400):
            raise


def grey_png(side: int) -> bytes:
    from PIL import Image

    Image.new("L", (side, side), 128).save(file := io.BytesIO(), "PNG")
    return file.getvalue()


async def _find_continuations(client: EngineClient) -> frozenset[Continuation]:
    """The kinds of half-written reply that this build and template can carry on."""
    found = set()
    question: Json = {"role": "user", "content": "question"}
    for thinking in (False, True):
        options = {"chat_template_kwargs": {"enable_thinking": thinking}}
        for thought, answer in (("", "answer"), ("thought", ""), ("thought", "answer")):
            reply = {"role": "assistant", "content": answer, "reasoning_content": thought}
            with suppress(EngineFault, InvalidRequest):
                start = await client.render({"messages": [question], **options})
                prompt = await client.render({"messages": [question, reply], **options})
                is_open = prompt.startswith(start) and prompt.endswith(answer or thought)
                if is_open and thought in prompt:
                    found.add((thinking, bool(thought), bool(answer)))
    return frozenset(found)
