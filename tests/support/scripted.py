"""Scripted engines, on a loop whose clock jumps, so that races can be replayed."""

import asyncio
import selectors
from itertools import count

import orjson

from llama_gateway.catalog.profile import Profile
from llama_gateway.engine.host import Host
from llama_gateway.errors import EngineLost, SetupError
from llama_gateway.launch.capabilities import Capabilities
from llama_gateway.launch.preparation import Facts
from llama_gateway.stored import fingerprint
from tests.support.facts import QWEN_35B, binary, machine

TOKEN_SECONDS = 0.1
LOAD_SECONDS = 2


class JumpingLoop(asyncio.SelectorEventLoop):
    """Where it would sleep, it moves its clock instead."""

    def __init__(self):
        self._now = 1.0
        loop = self

        class Selector(selectors.DefaultSelector):
            def select(self, timeout=None):
                assert timeout is not None, "every task waits, and no timer is set"
                loop._now += timeout
                return []

        super().__init__(Selector())

    def time(self):
        return self._now


class Response:
    def __init__(self, child, status, pieces, pace=0):
        self.status, self.was_closed = status, False
        self._child, self._pieces, self._pace = child, iter(pieces), pace

    async def read(self):
        await asyncio.sleep(self._pace)
        if self._child.is_dying:
            raise EngineLost
        return b"" if self.was_closed else next(self._pieces, b"")

    def close(self):
        self.was_closed = True


class ScriptedChild:
    """Its exit is seen a moment after its connections break, as a real one's is."""

    pids = count(1000)

    def __init__(self, host, plan, flags, on_exit):
        self._loop, self._host, self._on_exit = asyncio.get_running_loop(), host, on_exit
        self.plan, self.argv, self.pid = plan, [*plan.argv, *flags], next(self.pids)
        self.exit_code, self.is_dying = self._loop.create_future(), False
        self._loaded_at = self._loop.time() + LOAD_SECONDS

    async def send(self, path, body):
        await asyncio.sleep(0)
        if self.is_dying:
            raise EngineLost(reached=False)
        request = orjson.loads(body or b"{}")
        if self._loop.time() < self._loaded_at:
            return Response(self, 503, [b"Loading model"])
        if "action=save" in path:
            self._host.saves += 1
            await asyncio.sleep(1)
            if self._host.saves % 2:
                raise ZeroDivisionError("a fault that nobody foresaw")
            return Response(self, 500, [b"No space left"])
        if path == "/slots":
            return Response(self, 200, [b'[{"id": 0}]'])
        if request.get("stream"):
            return Response(
                self, 200, [b"data: {}\n\n"] * request.get("n_predict", 1), TOKEN_SECONDS
            )
        return Response(self, 200, [b'{"prompt": "", "tokens": [1], "id_slot": 0}'])

    async def stop(self, grace):
        self.kill()
        await asyncio.wait([self.exit_code])

    def kill(self, delay=0.05):
        if not self.is_dying:
            self.is_dying = True
            self._loop.call_later(delay, self._exit)

    def cpu_seconds(self):
        return 0

    def resident_bytes(self):
        return 0

    def _exit(self):
        self._host.children.remove(self)
        self.exit_code.set_result(-9)
        self._on_exit(-9)


class ScriptedHost(Host):
    def __init__(self):
        super().__init__()
        can = Capabilities(restore_clears_checkpoints=True, files_keep_checkpoints=True)
        self.binary = binary().model_copy(update={"can": can})
        self.children, self.missing, self.saves = [], set(), 0
        self.read_seconds = {}

    async def read_profile(self, model, folder, *, download):
        await asyncio.sleep(self.read_seconds.get(model.model.name, 0.01) if download else 0)
        if model.model.name in self.missing:
            raise SetupError("Cannot read it.")
        return Profile(model.model.name, QWEN_35B, identity=fingerprint())

    async def gather_facts(self, settings, model, profile):
        await asyncio.sleep(0.01)
        return Facts(model, profile, self.binary, machine(), settings.state_dir / "learned.json")

    async def offload(self, work):
        await asyncio.sleep(0)
        return work()

    async def explain_failed_start(self, failure, plan):
        return failure

    def spawn(self, plan, extra_flags, folder, on_line, on_exit):
        self.children.append(ScriptedChild(self, plan, extra_flags, on_exit))
        return self.children[-1]
