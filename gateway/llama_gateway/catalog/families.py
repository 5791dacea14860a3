"""The sampling that each family of models is meant to run with."""

from contextlib import suppress
from pathlib import Path

from pydantic import BaseModel, ValidationError

from llama_gateway.catalog.header import Header
from llama_gateway.config.document import Document
from llama_gateway.config.settings import BUILT_IN_MODES, Mode


class Family(BaseModel, frozen=True):
    """The sampling that a model's publisher recommends for each mode."""

    name: str = "unknown"
    efforts: tuple[str, ...] = ()
    modes: dict[str, Mode] = {}


_HEADER_NAMES = {"temp": "temperature", "penalty_repeat": "repeat_penalty"}


def family_in(header: Header) -> Family:
    """Returns the family of a model's architecture.

    An unknown one gets the values that its publisher wrote into the file.
    """
    if (family := _FAMILIES.get(header.architecture, Family())).modes:
        return family
    values = {}
    for key in ("temp", "top_p", "top_k", "min_p", "penalty_repeat"):
        value = header.metadata.get(f"general.sampling.{key}")
        if isinstance(value, int | float) and value >= 0:
            values[_HEADER_NAMES.get(key, key)] = round(value, 6)  # They are stored as float32.
    with suppress(ValidationError):
        return Family(name="in the file", modes=dict.fromkeys(BUILT_IN_MODES, Mode(**values)))
    return family


_FAMILIES = {
    architecture: Family(name=name, **keys)
    for name, keys in Document.read(Path(__file__).with_suffix(".yaml")).values().items()
    for architecture in keys["architectures"]
}
