"""Finds the remembered conversation that a request goes on from, among those of its API key."""

import secrets
import zlib
from collections.abc import Iterator
from contextlib import suppress
from typing import NamedTuple

from llama_gateway.conversations.memory import Memory, Outline
from llama_gateway.conversations.sketches import first_difference
from llama_gateway.conversations.store import TextStore
from llama_gateway.stored import fingerprint

_PREFIX = "chat-"
_MOST_CONVERSATIONS = 100
_QUICKLY_TRIED = 3
_MOST_PROMPT_BYTES = 4 * 1024**2


class Found(NamedTuple):
    """A remembered conversation, and how many messages a request shares with it."""

    name: str
    outline: Outline
    shared: int
    """The messages that the request has in common with it, from the first on."""


class Memories:
    """The outlines are in memory, and the text is in the store."""

    def __init__(self, store: TextStore) -> None:
        self._store = store
        self._outlines: dict[str, Outline] = {}
        """Oldest first."""
        self._prompts: dict[str, bytes] = {}
        """The messages of the newest conversations as their clients sent them. Never on disk."""
        self._clearing = store.notice_clearing()

    def recall(self) -> None:
        """Takes up what an earlier gateway kept. It blocks."""
        self._store.tidy()
        for name, data in self._store.read_all(_PREFIX):
            with suppress(ValueError):
                self._outlines[name] = Outline.model_validate_json(data)

    def goes_on_plainly(self, owner: str, model: str, tools: bytes, messages: bytes) -> bool:
        """Tells, without parsing, that a request only adds to one that needed no rewriting."""
        for _, (_, outline) in zip(range(_QUICKLY_TRIED), self._of(owner, model), strict=False):
            size, checksum = outline.plain_prefix or (0, None)
            if 0 < size < len(messages) and plain_checksum(tools, messages, size) == checksum:
                return True
        return False

    def relatives(self, new: Outline) -> list[Found]:
        """Returns the conversations that this request could take text from, the closest first."""
        found = [
            Found(name, old, first_difference(new.marks, old.marks))
            for name, old in self._of(new.owner, new.model)
        ]

        def closeness(one: Found) -> tuple[int, ...]:
            old = one.outline
            alike = (old.system_mark == new.system_mark) + (old.tools_mark == new.tools_mark)
            # A side request has a turn more of the history than its conversation's last request.
            history = one.shared and one.shared + 2 * alike
            return history, alike, bool(new.session) and old.session == new.session

        return sorted((one for one in found if any(closeness(one))), key=closeness, reverse=True)

    def recent_prompts(self, owner: str, model: str) -> list[bytes]:
        """Returns the last messages of this key's newest conversations, newest first."""
        return [self._prompts[name] for name, _ in self._of(owner, model) if name in self._prompts]

    async def load(self, name: str) -> Memory | None:
        with suppress(ValueError):
            return Memory.model_validate_json(await self._store.get(name) or b"")
        self._outlines.pop(name, None)
        return None

    def keep(self, memory: Memory, prompt: bytes, replaced: str | None, *, may_write: bool) -> None:
        """Remembers a request, in the place of its conversation's last one if that is named."""
        name = replaced or f"{_PREFIX}{fingerprint(memory.model)}-{secrets.token_hex(6)}"
        self._outlines.pop(name, None)
        self._outlines[name] = Outline.model_construct(
            **{field: getattr(memory, field) for field in Outline.model_fields}
        )
        self._store.put(name, memory.model_dump_json().encode(), may_write=may_write)
        self._prompts.pop(name, None)
        self._prompts[name] = prompt
        while sum(map(len, self._prompts.values())) > _MOST_PROMPT_BYTES:
            del self._prompts[next(iter(self._prompts))]
        if len(self._outlines) > _MOST_CONVERSATIONS:
            # A batch job's first turns must not push out the agents' conversations.
            older = list(self._outlines)[: _MOST_CONVERSATIONS // 2]
            going = min(older, key=lambda other: len(self._outlines[other].marks) > 2)
            del self._outlines[going]
            self._prompts.pop(going, None)
            self._store.remove(going)

    def _of(self, owner: str, model: str) -> Iterator[tuple[str, Outline]]:
        """Yields the newest first."""
        if (clearing := self._store.notice_clearing()) != self._clearing:
            self._clearing = clearing
            self._outlines.clear()
            self._prompts.clear()
        newest_first = reversed(self._outlines.items())
        return (item for item in newest_first if (item[1].owner, item[1].model) == (owner, model))


def plain_checksum(tools: bytes, messages: bytes, size: int) -> int:
    return zlib.crc32(memoryview(messages)[:size], zlib.crc32(tools))
