"""Holds a call's arguments to its tool's JSON schema."""

from collections.abc import Iterator
from functools import cache, partial
from typing import Any

from pydantic_core import SchemaValidator, core_schema

from llama_gateway.dialects.wire import Json


def fits(arguments: Json, schema: Json, *, allows_blanks: bool) -> bool:
    """Tells whether the engine's own grammar would have let the model write these arguments.

    That grammar knows only the listed parameters. A blank required one suggests a form to fill in.
    """
    if not arguments.keys() <= schema.get("properties", {}).keys():
        return False
    if not allows_blanks and any(arguments.get(name) == "" for name in schema.get("required", ())):
        return False
    try:
        return bool(_validator()(schema).is_valid(arguments))
    except Exception:  # A schema is a stranger's, and a broken one can fail in any way.
        return False


def types_of(schema: Json, name: str) -> set[str]:
    """Returns the JSON types that a parameter names. It is empty if it names none."""
    parameter = schema.get("properties", {}).get(name)
    if not isinstance(parameter, dict):
        return set()
    choices = [parameter, *parameter.get("anyOf", ()), *parameter.get("oneOf", ())]
    named = [choice["type"] for choice in choices if isinstance(choice, dict) and "type" in choice]
    return {kind for entry in named for kind in (entry if isinstance(entry, list) else [entry])}


@cache
def _validator() -> Any:
    """Returns the validator for a schema.

    Loaded at first use, since most gateways never need it. It fetches no remote `$ref`.
    """
    from jsonschema import Draft202012Validator, ValidationError, validators
    from referencing import Registry

    def pattern(_: object, expression: str, value: object, __: object) -> Iterator[Exception]:
        # Python's own regular expressions can take exponential time, and pydantic's cannot.
        matcher = SchemaValidator(core_schema.str_schema(pattern=expression))
        if isinstance(value, str) and not matcher.isinstance_python(value):
            yield ValidationError("does not match")

    rules = {"pattern": pattern, "patternProperties": lambda *_: None}
    return partial(validators.extend(Draft202012Validator, rules), registry=Registry())
