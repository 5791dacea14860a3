"""Reading a request's fields, with errors that name the field."""

from typing import Any

from llama_gateway.dialects.wire import Json
from llama_gateway.errors import InvalidRequest


def wrong(param: str, expected: str) -> InvalidRequest:
    return InvalidRequest(f"`{param}` must be {expected}.", param=param)


def as_object(value: Any, param: str) -> Json:
    """Returns an object, or an empty one where the field is absent."""
    if value is not None and not isinstance(value, dict):
        raise wrong(param, "an object")
    return value or {}


def as_objects(value: Any, param: str) -> list[Json]:
    """Returns an array of objects, or an empty one where the field is absent."""
    if value is None:
        return []
    if not isinstance(value, list):
        raise wrong(param, "an array of objects")
    for index, item in enumerate(value):
        if not isinstance(item, dict):
            raise wrong(f"{param}[{index}]", "an object")
    return value


def as_text(value: Any, param: str, default: str | None = None) -> str:
    """Returns a string. Without a `default`, the field is required."""
    if value is None and default is not None:
        return default
    if not isinstance(value, str):
        raise wrong(param, "a string")
    return value


def as_whole(value: Any, param: str) -> int | None:
    """Returns a whole number, or None where the field is absent."""
    if value is None:
        return None
    if isinstance(value, str) and value.removeprefix("-").isdecimal() and len(value) < 19:
        return int(value)
    if isinstance(value, bool) or not isinstance(value, int | float) or value != int(value):
        raise wrong(param, "a whole number")
    return max(min(int(value), 2**62), -(2**62))


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: object) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


def tool_call(call_id: object, name: object, arguments: object) -> Json:
    return {"id": call_id, "type": "function", "function": {"name": name, "arguments": arguments}}


def function_tool(source: Json, parameters: object) -> Json:
    """Returns a chat request's tool, with the name and the description of `source`."""
    described = {"description": source["description"]} if source.get("description") else {}
    function = {"name": source.get("name"), **described, "parameters": parameters}
    return {"type": "function", "function": function}


def as_template_sees(tools: list[Json]) -> list[Json]:
    """Returns tools as the engine gives them to the template, each with a description."""
    return [
        tool | {"function": {"name": "", "description": ""} | tool["function"]} for tool in tools
    ]
