"""What is known of each request: its figures, and never its text."""

import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from llama_gateway.dialects.wire import Json

CLIENT_LEFT = 499


@dataclass
class RequestRecord:
    id: str
    route: str
    model: str = ""
    mode: str = ""
    priority: str = "normal"
    status: int = CLIENT_LEFT
    error: str | None = None
    adjustments: dict[str, str] = field(default_factory=dict)
    pauses: int = 0
    queue_wait: float | None = None
    time_to_first_token: float | None = None
    duration: float = 0
    timings: Json = field(default_factory=dict)
    """As the engine reports them."""
    time: float = field(default_factory=time.time)
    began: float = field(default_factory=lambda: time.monotonic())

    def adjust(self, adjustments: Mapping[str, str]) -> None:
        self.adjustments.update(adjustments)

    def elapsed(self) -> float:
        return time.monotonic() - self.began

    @property
    def tokens(self) -> dict[str, int]:
        count = self.timings.get
        return {
            "prompt": count("prompt_n", 0) + count("cache_n", 0),
            "cached": count("cache_n", 0),
            "generated": count("predicted_n", 0),
            "drafted": count("draft_n", 0),
            "accepted": count("draft_n_accepted", 0),
        }

    @property
    def tokens_per_second(self) -> float | None:
        """The first token comes with the prefill, so a speed takes two."""
        generated, spent = self.timings.get("predicted_n", 0), self.timings.get("predicted_ms")
        return 1000 * (generated - 1) / spent if generated > 1 and spent else None

    def describe(self) -> Json:
        fields = {k: value for k, value in vars(self).items() if k not in ("timings", "began")}
        derived = {"tokens": self.tokens, "tokens_per_second": self.tokens_per_second}
        return fields | derived | {"adjustments": list(self.adjustments)}

    def __str__(self) -> str:
        tokens, speed = self.tokens, self.tokens_per_second
        facts = [
            f"{self.id} {self.route} {self.status}",
            self.error,
            f"{self.model}:{self.mode}".strip(":"),
            self.priority != "normal" and self.priority,
            f"{self.duration:.2f}s",
            self.queue_wait is not None and f"wait={self.queue_wait:.2f}s",
            tokens["prompt"] and f"prompt={tokens['prompt']} cached={tokens['cached']}",
            tokens["generated"] and f"generated={tokens['generated']}",
            speed and f"{speed:.1f}tok/s",
            tokens["drafted"] and f"drafts={tokens['accepted']}/{tokens['drafted']}",
            self.pauses and f"pauses={self.pauses}",
            self.adjustments and f"adjusted={','.join(self.adjustments)}",
        ]
        return " ".join(str(fact) for fact in facts if fact)
