"""Files of the first format, whose names hold all that is known of them."""

import re
from pathlib import Path
from typing import NamedTuple

from llama_gateway.dialects.wire import Json
from llama_gateway.launch.plan import Plan
from llama_gateway.stored import fingerprint

FOLDER = "warm-v1"
_NAME = re.compile(r"(\w+)-(\d+)-(\w+)-(\d+)-([0-9a-f]{8})\.slot")
_WORDS = ("cache-type", "flash", "kv", "parallel", "rope", "yarn", "lora", "vector", "swa")


class OldFile(NamedTuple):
    """A saved state of the first format, which has no record beside it."""

    path: Path
    key: str
    messages: int
    conversation: str
    tokens: int
    checksum: int

    @classmethod
    def at(cls, path: Path) -> "OldFile | None":
        if not (name := _NAME.fullmatch(path.name)):
            return None
        return cls(path, name[1], int(name[2]), name[3], int(name[4]), int(name[5], 16))

    def begins(self, messages: list[Json]) -> bool:
        return fingerprint(messages[: self.messages]) == self.conversation


def old_key(name: str, plan: Plan) -> str:
    """Returns the key under which the first format kept this launch's files."""
    flags = [(f.name, f.values) for f in plan.flags if any(word in f.name for word in _WORDS)]
    identity = (name, plan.profile.identity, plan.binary.identity)
    return fingerprint(identity, sorted(flags), bool(plan.draft))
