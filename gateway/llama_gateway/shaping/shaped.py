"""A request on its way to the engine."""

from dataclasses import dataclass, field

from llama_gateway.dialects.wire import Json


@dataclass
class Shaped:
    body: Json
    """The shapers replace its values and never change them in place, so the client's stay whole."""
    mode: str = ""
    thinking: bool = False
    limit: int | None = None
    has_own_budget: bool = False
    has_images: bool = False
    prefill: Json | None = None
    width: int = 1
    """The slots that it takes."""
    adjustments: dict[str, str] = field(default_factory=dict)
    """The reason for each change, by its code."""
    sources: dict[str, str] = field(default_factory=dict)
    """Where thinking and each sampling value came from."""
