"""What a child must do before it counts as ready, and what it turns out to be able to do."""

import base64
import io
import math

from llama_gateway.config.flags import number_of
from llama_gateway.dialects.base import Form
from llama_gateway.engine.client import EngineClient
from llama_gateway.engine.continuations import Continuations, find_continuations
from llama_gateway.errors import EngineRefusal, InvalidRequest
from llama_gateway.launch.memory import DEFAULT_UBATCH
from llama_gateway.launch.plan import Plan

# The same one-token request twice aborts some builds, so the proof leaves no exact match behind.
_SHORT_ANSWER = {"n_predict": 4, "cache_prompt": False, "ignore_eos": True}
_SCREENSHOT_SIDE = 1024
_PIXELS_PER_TOKEN_SIDE = 32


async def prove(client: EngineClient, plan: Plan) -> Continuations:
    """Makes the model do each kind of work that it is for, and returns what it can carry on."""
    sees_images = await client.sees_images()
    if plan.model.kind == "embedding":
        await client.embed({"input": "proof"})
    elif plan.model.kind == "rerank":
        await client.rerank({"query": "proof", "documents": ["proof"]})
    else:
        await _prove_text(client, plan)
        if plan.profile.projector and sees_images:
            await _prove_vision(client)
        return await find_continuations(client)
    return Continuations()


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
