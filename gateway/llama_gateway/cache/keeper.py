"""Carries the costliest conversations across a restart of the engine."""

import asyncio
import logging
import time
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

from llama_gateway.cache.store import SlotFile, SlotFolder
from llama_gateway.config.model_config import ModelConfig
from llama_gateway.config.settings import Settings
from llama_gateway.dialects.base import Form
from llama_gateway.dialects.fields import tool_call
from llama_gateway.dialects.wire import Json
from llama_gateway.engine.client import EngineClient
from llama_gateway.engine.host import Host
from llama_gateway.engine.instance import Instance
from llama_gateway.engine.quirks.stale_checkpoints import clear_checkpoints
from llama_gateway.errors import ApiError, EngineFault, EngineLost, GatewayError, InvalidRequest
from llama_gateway.launch.plan import Plan
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.state import fingerprint
from llama_gateway.tasks import Background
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
    shaped: Shaped
    tokens: int
    awaits_tool: bool
    used: float

    @property
    def messages(self) -> list[Json]:
        return list(self.shaped.body["messages"])

    def continues(self, file: SlotFile) -> bool:
        return fingerprint(self.messages[: file.messages]) == file.conversation

    def equals(self, file: SlotFile) -> bool:
        return len(self.messages) == file.messages and self.continues(file)


def _worth(item: _Conversation | SlotFile) -> float:
    return float(item.tokens * 0.5 ** (max(time.time() - item.used, 0) / _HALF_LIFE))


class WarmCache:
    def __init__(self, config: ModelConfig, host: Host, background: Background) -> None:
        self._config, self._host, self._background = config, host, background
        self._name = config.name
        self._enabled = config.keys.warm_cache and config.keys.kind == "chat"
        self._folder = SlotFolder(config.settings.state_dir)
        self._unsaved: list[_Conversation] = []
        self._has_complained = False

    @property
    def _slots(self) -> int:
        return self._config.keys.slots

    @property
    def _size_limit(self) -> int:
        return self._config.settings.limits.warm_cache

    def follow(self, settings: Settings) -> None:
        """Before a reload takes effect. Switching it off holds for a retired model too."""
        if not (keys := settings.models.get(self._name)):
            return
        if self._enabled and not keys.warm_cache:
            self._unsaved = []
            forget = partial(self._forget, self._config.settings)
            self._background.spawn(forget, "Clearing the warm cache")
        self._enabled = keys.warm_cache and self._config.keys.kind == "chat"

    def note(self, shaped: Shaped, tokens: int, *, awaits_tool: bool) -> None:
        """A chat request has been answered."""
        if not self._enabled or tokens < _FEWEST_TOKENS:
            return
        new = _Conversation(shaped, tokens, awaits_tool, time.time())
        others = [old for old in self._unsaved if not shaped.extends(old.shaped)]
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
        for slot, file in enumerate(
            sorted(files, key=_worth, reverse=True)[: instance.plan.model.slots]
        ):
            try:
                # The engine accepts damage inside the tensors, and would answer from it.
                if file.tokens < instance.context and await in_thread(file.is_intact):
                    await clear_checkpoints(instance.client, slot)
                    await instance.client.restore_slot(slot, file.path.name)
                    log.info("%s: restored a conversation of %d tokens.", self._name, file.tokens)
                    continue
            except (EngineFault, InvalidRequest):
                pass
            except EngineLost:
                file.remove()
                raise
            file.remove()

    async def save(self, instance: Instance) -> None:
        conversations, self._unsaved = self._unsaved, []
        if not conversations or "--slot-save-path" not in instance.process.argv:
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
        except (ApiError, EngineLost, OSError) as error:
            self._complain(str(error)[:200])
        finally:
            self._folder.trim(self._size_limit)
            if not self._enabled:  # Switched off in the meantime.
                self._remove_files(instance.plan)

    async def _forget(self, settings: Settings) -> None:
        """A file's name tells its model only through the launch that wrote it."""
        keys = settings.models[self._name]
        with suppress(GatewayError):
            profile = await self._host.read_profile(keys, settings.folder, download=False)
            facts = await self._host.gather_facts(settings, keys, profile)
            self._remove_files(facts.plan(facts.remembered()))

    def _remove_files(self, plan: Plan) -> None:
        for file in self._folder.files(self._key(plan)):
            file.remove()

    async def _save(self, instance: Instance, conversation: _Conversation) -> SlotFile:
        client, need = instance.client, instance.plan.need
        if need and need.kv_per_token * conversation.tokens > 2 * self._size_limit:
            raise OSError("the conversation is larger than `limits.warm_cache`")
        unfinished = self._folder.new_partial()
        try:
            if instance.plan.profile.projector:  # Some builds refuse; ask before the costly part.
                await client.save_slot(0, unfinished.name)
            tokens = await _next_turns_prefix(client, conversation)
            # Recurrent state cannot be rolled back once restored, so the slot must end just here.
            read = await client.complete(Form.NATIVE, {"prompt": tokens, "n_predict": 0})
            await client.save_slot(read["id_slot"], unfinished.name)
            messages = conversation.messages
            name = (self._key(instance.plan), len(messages), fingerprint(messages), len(tokens))
            file = await in_thread(lambda: self._folder.commit(unfinished, name, conversation.used))
        finally:
            unfinished.unlink(missing_ok=True)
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


async def _next_turns_prefix(client: EngineClient, conversation: _Conversation) -> list[int]:
    """The tokens that the next request will start with, whatever its client sends back."""
    request, messages = conversation.shaped.body, conversation.messages
    if messages[-1]["role"] == "assistant":  # A prefill, which comes back completed.
        messages = messages[:-1]
    reply: Json = {"role": "assistant", "content": "reply"}
    follower: Json = {"role": "user", "content": "next"}
    if conversation.awaits_tool:
        reply["tool_calls"] = [tool_call("call00001", "tool", "{}")]
        follower = {"role": "tool", "tool_call_id": "call00001", "content": "next"}
    closed = await client.render(request | {"messages": messages, "add_generation_prompt": False})
    later = await client.render(request | {"messages": [*messages, reply, follower]})
    now, then = await client.tokenize(closed), await client.tokenize(later)
    differences = (
        index for index, pair in enumerate(zip(now, then, strict=False)) if pair[0] != pair[1]
    )
    return now[: next(differences, len(now))]
