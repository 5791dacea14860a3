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
_COMBINATIONS = ("anyOf", "oneOf", "allOf")
_SCHEMA_LISTS = (*_COMBINATIONS, "prefixItems")
_ANY_VALUE = ("string", "number", "boolean", "array", "object", "null")
_REMARKS = {"description", "title", "default", "examples", "$comment", "deprecated"}
_DEEPEST_ROOT = 4
# Anchored, with no shorthand classes, look-around, lazy matching or long repeats.
_PLAIN_PATTERN = re.compile(
    r"\^(?:[\w :/@#,=~-]|\\[.*+?()\[\]{}|]|\[\^?[\w .:/@#+-]+\]|\((?!\?)|[.|)]"
    r"|(?<![*+?}(|^])(?:[*+?]|\{\d{1,2}(?:,\d{0,2})?\}))*\$",
    re.ASCII,
)


def relax(schema: Json) -> Json:
    """A tool's parameters."""
    return _relax(_as_plain_object(schema, schema), schema, is_root=True)


def _as_plain_object(schema: Any, root: Json, depth: int = 0) -> Json:
    """The engine reads only a root's own `properties`, and forces `{}` where there are none."""
    if not isinstance(schema, dict) or depth > _DEEPEST_ROOT:
        return {}
    reference = schema.get("$ref")
    groups: dict[str, list[Any]] = {
        key: schema[key] for key in _COMBINATIONS if isinstance(schema.get(key), list)
    }
    conditional = [schema[key] for key in ("then", "else") if key in schema]
    if not (groups or conditional or isinstance(reference, str)):
        return schema
    groups |= {"$ref": [_target(reference, root)]} if isinstance(reference, str) else {}
    properties = {name: [inner] for name, inner in _members(schema).items()}
    required = _required(schema)
    groups["if"] = [{}, *conditional]
    for key, branches in groups.items():
        plain = [_as_plain_object(branch, root, depth + 1) for branch in branches]
        for name, inner in (item for branch in plain for item in _members(branch).items()):
            if name not in _members(schema) and inner not in properties.setdefault(name, []):
                properties[name].append(inner)
        needs = [_required(branch) for branch in plain]
        is_choice = key in ("anyOf", "oneOf", "if")
        required += [
            n for need in needs for n in need if not is_choice or all(n in o for o in needs)
        ]
    choices = [
        " or ".join(
            ", ".join(_required(b)) or "nothing" for b in groups[key] if isinstance(b, dict)
        )
        for key in ("anyOf", "oneOf")
        if any(map(_required, groups.get(key, ())))
    ]
    dropped = (*_COMBINATIONS, "$ref", "if", "then", "else")
    flat = {key: value for key, value in schema.items() if key not in dropped} | {"type": "object"}
    flat["properties"] = {n: o[0] if len(o) == 1 else {"anyOf": o} for n, o in properties.items()}
    flat["required"] = list(dict.fromkeys(required))
    if choices:
        flat["description"] = f"{schema.get('description', '')} (give {'; '.join(choices)})".strip()
    return flat


def _members(schema: Json) -> Json:
    return schema["properties"] if isinstance(schema.get("properties"), dict) else {}


def _required(schema: Any) -> list[str]:
    names = schema.get("required") if isinstance(schema, dict) else None
    return [name for name in names if isinstance(name, str)] if isinstance(names, list) else []


def _relax(schema: Any, root: Json, *, is_root: bool = False) -> Json:
    if not isinstance(schema, dict):
        schema = {}  # `true`, which allows anything.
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
    if not is_root and not kept.keys() - _REMARKS:  # Some builds would take it for an object.
        kept["type"] = list(_ANY_VALUE)
    return kept


def _relax_within(key: str, value: Any, root: Json) -> Any:
    if key in _SCHEMA_MAPS:
        return {name: _relax(inner, root) for name, inner in value.items() if inner is not False}
    if key in _SCHEMA_LISTS or (key == "items" and isinstance(value, list)):
        return [_relax(inner, root) for inner in value]
    if key == "items" or (key == "additionalProperties" and isinstance(value, dict) and value):
        return _relax(value, root)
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


def _target(reference: str, root: Json) -> Any:
    target: Any = root
    for step in reference.split("/")[1:]:
        target = target.get(step) if isinstance(target, dict) else None
    return target


def _resolves(reference: str, root: Json) -> bool:
    target = _target(reference, root)
    return reference.startswith("#/") and isinstance(target, dict) and "$ref" not in target


def outline(schema: Json) -> Json:
    """The last resort: only the parameters' names and types, with the rest as their description."""
    properties = {}
    for name, inner in schema.get("properties", {}).items():
        kind = {"type": inner["type"]} if "type" in inner else {}
        properties[name] = {**kind, "description": orjson.dumps(inner).decode()}
    return {"type": "object", "properties": properties, "required": schema.get("required", [])}
