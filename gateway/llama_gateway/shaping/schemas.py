"""Relaxes a tool's JSON schema to what the engine's grammar can compile.

The engine refuses some schemas. For others it drops the whole grammar without a word, and then
cannot parse the model's call. A rule that is taken out moves into the description, so that the
model still knows of it.
"""

import re
from typing import Any

import orjson

from llama_gateway.dialects.wire import Json

_TYPES = ("string", "number", "integer", "boolean", "null", "array", "object")
_BOUNDS = ("minLength", "maxLength", "minItems", "maxItems")
_MOST_REPEATS = 1000  # The grammar refuses 2,000, and nested repeats multiply.
_SCHEMA_MAPS = ("properties", "$defs", "definitions")
_SCHEMA_LISTS = ("anyOf", "oneOf", "allOf", "prefixItems")
# Anchored, with no shorthand classes, look-around, lazy matching or long repeats.
_PLAIN_PATTERN = re.compile(
    r"\^(?:[\w :/@#,=~-]|\\[.*+?()\[\]{}|]|\[\^?[\w .:/@#+-]+\]|\((?!\?)|[.|)]"
    r"|(?<![*+?}(|^])(?:[*+?]|\{\d{1,2}(?:,\d{0,2})?\}))*\$",
    re.ASCII,
)


def relax(schema: Any, root: Json | None = None) -> Json:
    if not isinstance(schema, dict):
        return {}  # `true`, which allows anything.
    root = root or schema
    kept, hints = {}, []
    for key, value in schema.items():
        if _compiles(key, value, root):
            kept[key] = _relax_within(key, value, root)
        elif value is not None:
            hints.append(
                f"{key}: {value if isinstance(value, str) else orjson.dumps(value).decode()}"
            )
    if hints:
        kept["description"] = f"{kept.get('description', '')} ({'; '.join(hints)})".strip()
    return kept


def _relax_within(key: str, value: Any, root: Json) -> Any:
    if key in _SCHEMA_MAPS:
        return {name: relax(inner, root) for name, inner in value.items() if inner is not False}
    if key in _SCHEMA_LISTS or (key == "items" and isinstance(value, list)):
        return [relax(inner, root) for inner in value]
    if key == "items" or (key == "additionalProperties" and isinstance(value, dict)):
        return relax(value, root)
    return value


def _compiles(key: str, value: Any, root: Json) -> bool:
    if key == "pattern":
        is_plain = isinstance(value, str) and len(value) < 200 and _PLAIN_PATTERN.fullmatch(value)
        return bool(is_plain) and _is_regex(value)
    if key in _BOUNDS:
        return isinstance(value, int) and 0 <= value <= _MOST_REPEATS
    if key == "type":
        names = value if isinstance(value, list) else [value]
        return bool(names) and all(name in _TYPES for name in names)
    if key == "$ref":
        return isinstance(value, str) and _resolves(value, root)
    if key in (*_SCHEMA_LISTS, "enum"):
        return isinstance(value, list) and bool(value)
    if key == "required":
        return isinstance(value, list) and all(isinstance(name, str) for name in value)
    return isinstance(value, dict) if key in _SCHEMA_MAPS else True


def _is_regex(pattern: str) -> bool:
    try:
        return bool(re.compile(pattern))
    except re.error:
        return False


def _resolves(reference: str, root: Json) -> bool:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return reference.startswith("#/") and isinstance(target, dict) and "$ref" not in target


def outline(schema: Json) -> Json:
    """The last resort: only the parameters' names and types, with the rest as their description."""
    properties = {}
    for name, inner in schema.get("properties", {}).items():
        kind = {"type": inner["type"]} if "type" in inner else {}
        properties[name] = {**kind, "description": orjson.dumps(inner).decode()}
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}
