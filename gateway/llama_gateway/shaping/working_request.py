"""A request while it is being shaped. It never leaves this package."""

from dataclasses import dataclass, field

from llama_gateway.dialects.wire import Json


@dataclass
class WorkingRequest:
    """A request while it is being shaped, with each adjustment so far."""

    body: Json
    """The shapers replace its values and never change them in place, so the client's stay whole."""
    mode: str = ""
    thinking: bool = False
    limit: int | None = None
    has_own_budget: bool = False
    prefill: Json | None = None
    choices: int = 1
    prompts: int = 1
    stops: tuple[str, ...] = ()
    answer_format: Json | None = None
    shown_tools: list[Json] | None = None
    """Those at the top of the prompt, where that is not all of them."""
    definitions: dict[str, Json] = field(default_factory=dict)
    adjustments: dict[str, str] = field(default_factory=dict)
    sources: dict[str, str] = field(default_factory=dict)
