"""The sampling that each family of models is meant to run with."""

from functools import cache
from pathlib import Path

from pydantic import BaseModel

from llama_gateway.config.document import Document
from llama_gateway.config.settings import Mode


class Family(BaseModel, frozen=True):
    name: str = "unknown"
    efforts: tuple[str, ...] = ()
    modes: dict[str, Mode] = {}


@cache
def family_of(architecture: str) -> Family:
    for name, keys in Document.read(Path(__file__).with_suffix(".yaml")).values().items():
        if architecture in keys.pop("architectures"):
            return Family(name=name, **keys)
    return Family()
