"""Pieces of requests that several tests send."""

import base64

from llama_gateway.engine.proof import grey_png

WEATHER_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}},
    "required": ["city"],
}
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
SAW_IMAGE = "I see an image."


def tool(name="get_weather", parameters=WEATHER_SCHEMA):
    return {"type": "function", "function": {"name": name, "parameters": parameters}}


def image_at(url):
    return [{"type": "image_url", "image_url": {"url": url}}]


def image(side):
    return image_at("data:image/png;base64," + base64.b64encode(grey_png(side)).decode())


def in_pieces(text, size=4):
    return [text[start : start + size] for start in range(0, len(text), size)]


def first_alarm(finder, text):
    """The characters after which a loop finder first says that the text goes round."""
    return next((4 * n for n, piece in enumerate(in_pieces(text), 1) if finder.add(piece)), None)
