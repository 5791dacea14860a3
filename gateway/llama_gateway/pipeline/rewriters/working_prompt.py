"""A chat request in parts, beside the remembered conversation that it goes on from."""

from dataclasses import dataclass, field
from functools import cached_property

import orjson

from llama_gateway.conversations.memory import Memory, Note
from llama_gateway.dialects.wire import Json
from llama_gateway.shaping.shaped import Shaped

# Below this many tokens, reading again takes a few seconds, and the client's own text is better.
FEWEST_SPARED_TOKENS = 4096


@dataclass
class WorkingPrompt:
    """The rewriters replace its parts, and never change a message in place."""

    system: Json | None
    tools: list[Json]
    """As the prompt shows them. The engine enforces the request's own."""
    messages: list[Json]
    """After the system message, and without their notes."""
    memory: Memory
    shared: int
    """The messages that it has in common with the memory."""
    notes: list[Note] = field(default_factory=list)
    adjustments: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, shaped: Shaped, memory: Memory, shared: int = 0) -> "WorkingPrompt":
        messages = orjson.loads(shaped.prompt)
        system = messages.pop(0) if messages[0]["role"] in ("system", "developer") else None
        return cls(system, shaped.shown_tools, messages, memory, shared)

    @cached_property
    def sizes(self) -> list[int]:
        """The bytes of each message."""
        return [len(orjson.dumps(message)) for message in self.messages]

    def tokens_in(self, size: int) -> float:
        """Estimates the tokens of so many bytes, from what the engine counted last time."""
        return size * self.memory.tokens_per_byte

    def shared_bytes_from(self, index: int) -> int:
        return sum(self.sizes[index : self.shared])
