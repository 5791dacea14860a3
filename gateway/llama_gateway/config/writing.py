"""Writes config files: a new one from pasted flags, or new values into one that exists."""

import io
import re
from collections.abc import Mapping
from typing import Any

from ruamel.yaml import YAML

from llama_gateway.config.flags import parse_command

_HEADING = """\
# Written by `llama-gateway init` from a llama-server command line.
# `llama-gateway check` shows the final command line, and the reason for each change to it.
"""
_REMARKS = {
    "context": "tokens per slot",
    "slots": "requests that run at once",
    "mtp": "draft length, auto or off",
    "fit_target": "MiB left free on each GPU",
}


def pasted_as_yaml(keys: Mapping[str, Any]) -> str:
    models = {name: _readable(model) for name, model in keys["models"].items()}
    yaml, text = YAML(), io.StringIO()
    yaml.width = 4096
    yaml.dump({"version": 1, **keys, "models": models}, text)
    remarked = re.compile(rf"^    ({'|'.join(_REMARKS)}): .*", re.MULTILINE)
    return _HEADING + remarked.sub(lambda m: f"{m[0]}  # {_REMARKS[m[1]]}", text.getvalue())


def _readable(model: dict[str, Any]) -> dict[str, Any]:
    args = " ".join(map(str, parse_command(model["args"])[0]))
    keys = {key: value for key, value in model.items() if key != "args"}
    numbers = {key: int(v) for key, v in keys.items() if isinstance(v, str) and v.isdecimal()}
    return {"model": keys["model"], **keys, **numbers} | ({"args": args} if args else {})
