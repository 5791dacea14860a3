"""The JSON schema that editors check a config against. `make schema` writes it."""

import json
from typing import Any

from llama_gateway.config.settings import Settings


def _lenient(node: Any) -> Any:
    """Widens a schema to all that the gateway accepts.

    The file may spell numbers and switches as text, such as "0.7" and off.
    """
    if isinstance(node, list):
        return list(map(_lenient, node))
    if not isinstance(node, dict):
        return node
    schema = {key: _lenient(value) for key, value in node.items() if key != "title"}
    if schema.get("type") in ("boolean", "number", "integer"):
        schema["type"] = [schema["type"], "string"]
    return schema


def config_schema() -> str:
    """Returns the JSON schema of the config file."""
    schema = _lenient(Settings.model_json_schema())
    schema["properties"]["listen"]["default"] = str(Settings.model_fields["listen"].default)
    del schema["$defs"]["ModelSettings"]["required"]  # -m in `args` counts as `model`.
    heading = {"$schema": "https://json-schema.org/draft/2020-12/schema", "title": "llama-gateway"}
    return json.dumps(heading | schema, indent=1)


if __name__ == "__main__":
    print(config_schema())
