"""Carries the costliest conversations across a restart of the engine."""

import asyncio
import logging
import time
from dataclasses import dataclass
from pathlib import Path

from llama_gateway.config.settings import ModelSettings
from llama_gateway.dialects.fields import tool_call
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.link import Link
from llama_gateway.engine.plan import Plan
from llama_gateway.errors import EngineLost, EngineRefusal
from llama_gateway.serving.slot_files import SlotFile, SlotFolder
from llama_gateway.state import fingerprint
from llama_gateway.threads import in_thread

_FEWEST_TOKENS = 256
_SAVE_TIME = 30
# So that today's conversation outranks a longer one that was left yesterday.
_HALF_LIFE = 2 * 3600
_SHAPES_THE_CACHE = (
    "cache-type",
    "flash",
    "kv",
    "parallel",
    "rope",
    "yarn",
    "lora",
    "vector",
    "swa",
)
log = logging.getLogger(__name__)


@dataclass(frozen=True)
class _Conversation:
    request: Json
    tokens: int
    awaits_tool: bool
    used: float

    @property
    def messages(self) -> list[Json]:
        return list(self.request["messages"])

    def continues(self, file: SlotFile) -> bool:
        return fingerprint(self.messages[: file.messages]) == file.conversation

    def equals(self, file: SlotFile) -> bool:
        return len(self.messages) == file.messages and self.continues(file)


def _worth(item: _Conversation | SlotFile) -> float:
    return float(item.tokens * 0.5 ** (max(time.time() - item.used, 0) / _HALF_LIFE))


class WarmCache:
    def __init__(self, name: str, state_dir: Path, model: ModelSettings) -> None:
        self.size_limit = 0
        self._name = name
        self._slots = model.slots
        self._enabled = model.warm_cache and model.kind == "chat"
        self._folder = SlotFolder(state_dir)
        self._unsaved: list[_Conversation] = []
        self._has_complained = False

    def note(self, request: Json, tokens: int, *, awaits_tool: bool) -> None:
        """A chat request has been answered."""
        if not self._enabled or tokens < _FEWEST_TOKENS:
            return
        new = _Conversation(request, tokens, awaits_tool, time.time())
        messages = new.messages
        others = [old for old in self._unsaved if messages[: len(old.messages)] != old.messages]
        self._unsaved = sorted([new, *others], key=_worth, reverse=True)[: self._slots]

    def launch_flags(self, plan: Plan) -> list[str]:
        if not self._enabled or not plan.binary.has("--slot-save-path"):
            return []
        try:
            self._folder.create()
        except OSError as error:
            self._complain(f"{self._folder.path}: {error.strerror}")
            return []
        return ["--slot-save-path", str(self._folder.path)]

    async def restore(self, instance: Instance) -> None:
        files = self._folder.files(self._key(instance.plan)) if self._enabled else []
        for slot, file in enumerate(sorted(files, key=_worth, reverse=True)[: self._slots]):
            try:
                # The engine accepts damage inside the tensors, and would answer from it.
                if file.tokens < instance.context and await in_thread(file.is_intact):
                    # b9222 keeps the slot's checkpoints across a restore, and answers from them.
                    clearing = {"prompt": "~", "n_predict": 2, "cache_prompt": False}
                    await instance.link.work("/completion", clearing | {"id_slot": slot})
                    name = {"filename": file.path.name}
                    await instance.link.work(f"/slots/{slot}?action=restore", name)
                    log.info("%s: restored a conversation of %d tokens.", self._name, file.tokens)
                    continue
            except EngineRefusal:
                pass
            except EngineLost:
                file.remove()
                raise
            file.remove()

    async def save(self, instance: Instance) -> None:
        conversations, self._unsaved = self._unsaved, []
        if not conversations or "--slot-save-path" not in instance.argv:
            return
        key = self._key(instance.plan)
        try:
            files = self._folder.files(key)
            # Reading one that is saved already could be an exact match with its restored copy.
            conversations = [c for c in conversations if not any(map(c.equals, files))]
            older = [file for file in files if not any(c.continues(file) for c in conversations)]
            candidates: list[_Conversation | SlotFile] = [*conversations, *older]
            best = sorted(candidates, key=_worth, reverse=True)[: self._slots]
            async with asyncio.timeout(_SAVE_TIME):
                kept = [
                    x if isinstance(x, SlotFile) else await self._save(instance, x) for x in best
                ]
            for file in files:
                if file.path not in [other.path for other in kept]:
                    file.remove()
        except TimeoutError:
            self._complain(f"saving took more than {_SAVE_TIME} s")
        except (EngineRefusal, EngineLost, OSError) as error:
            self._complain(str(error)[:200])
        finally:
            self._folder.trim(self.size_limit)

    async def _save(self, instance: Instance, conversation: _Conversation) -> SlotFile:
        link, need = instance.link, instance.plan.need
        if need and need.kv_per_token * conversation.tokens > 2 * self.size_limit:
            raise OSError("the conversation is larger than `limits.warm_cache`")
        partial = self._folder.new_partial()
        try:
            if instance.plan.profile.projector:  # Some builds refuse; ask before the costly part.
                await link.work("/slots/0?action=save", {"filename": partial.name})
            tokens = await _next_turns_prefix(link, conversation)
            # Recurrent state cannot be rolled back once restored, so the slot must end just here.
            read = await link.work("/completion", {"prompt": tokens, "n_predict": 0})
            await link.work(f"/slots/{read['id_slot']}?action=save", {"filename": partial.name})
            messages = conversation.messages
            name = (self._key(instance.plan), len(messages), fingerprint(messages), len(tokens))
            file = await in_thread(lambda: self._folder.commit(partial, name, conversation.used))
        finally:
            partial.unlink(missing_ok=True)
        log.info("%s: saved a conversation of %d tokens.", self._name, len(tokens))
        return file

    def _key(self, plan: Plan) -> str:
        flags = [
            (f.name, f.values) for f in plan.flags if any(w in f.name for w in _SHAPES_THE_CACHE)
        ]
        identity = (self._name, plan.profile.identity, plan.binary.identity)
        return fingerprint(identity, sorted(flags), bool(plan.draft))

    def _complain(self, reason: str) -> None:
        if not self._has_complained:
            self._has_complained = True
            log.warning("%s: the warm cache cannot be saved: %s", self._name, reason)


async def _next_turns_prefix(link: Link, conversation: _Conversation) -> list[int]:
    """The tokens that the next request will start with, whatever its client sends back."""
    request, messages = conversation.request, conversation.messages
    if messages[-1]["role"] == "assistant":  # A prefill, which comes back completed.
        messages = messages[:-1]
    reply: Json = {"role": "assistant", "content": "reply"}
    follower: Json = {"role": "user", "content": "next"}
    if conversation.awaits_tool:
        reply["tool_calls"] = [tool_call("call00001", "tool", "{}")]
        follower = {"role": "tool", "tool_call_id": "call00001", "content": "next"}
    closed = await link.render(request | {"messages": messages, "add_generation_prompt": False})
    later = await link.render(request | {"messages": [*messages, reply, follower]})
    now, then = await link.tokenize(closed), await link.tokenize(later)
    differences = (
        index for index, pair in enumerate(zip(now, then, strict=False)) if pair[0] != pair[1]
    )
    return now[: next(differences, len(now))]
