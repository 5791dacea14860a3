"""The tools that each thread last had, for a request that leaves them out."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, Literal

import orjson
from pydantic import BaseModel

from llama_gateway.engine.host import Host
from llama_gateway.stored import fingerprint, read_record, write_record
from llama_gateway.tasks import Background

FOLDER = "thread-tools"
_MOST_THREADS = 64


class _Record(BaseModel):
    version: Literal[1] = 1
    tools: Any


class ThreadTools:
    """Keeps the tools of the most recent threads, in memory and on disk."""

    def __init__(self, state_dir: Path, host: Host, background: Background) -> None:
        self._folder, self._host, self._background = state_dir / FOLDER, host, background
        self._recent: dict[str, bytes] = {}
        """Oldest first."""

    def remember(self, thread: object, tools: object, *, may_write: bool) -> None:
        name, encoded = fingerprint(thread), orjson.dumps(tools)
        if self._recent.pop(name, None) != encoded and may_write:
            write = partial(self._host.offload, partial(self._write, name, tools))
            self._background.spawn(write, "Keeping a thread's tools")
        self._recent[name] = encoded
        if len(self._recent) > _MOST_THREADS:
            del self._recent[next(iter(self._recent))]

    async def recall(self, thread: object) -> Any:
        if encoded := self._recent.get(name := fingerprint(thread)):
            return orjson.loads(encoded)
        record = await self._host.offload(
            partial(read_record, self._folder / f"{name}.json", _Record)
        )
        return record and record.tools

    def _write(self, name: str, tools: object) -> None:
        write_record(self._folder / f"{name}.json", _Record(tools=tools))
        with suppress(OSError):
            by_age = sorted(self._folder.glob("*.json"), key=lambda path: path.stat().st_mtime)
            for path in by_age[:-_MOST_THREADS]:
                path.unlink()
