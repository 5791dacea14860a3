"""Runs the Linux commands of docs/start.md, in order, with a stand-in for the hub."""

import re
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.support import resources
from tests.support.agents import OFFLINE, TOOLS
from tests.support.running import GREETING, Server
from tests.support.web import Hub

pytestmark = [pytest.mark.clients, pytest.mark.timeout(400)]
PROJECT = Path(__file__).parents[2]


def test_newcomer_gets_from_a_bare_machine_to_an_agents_answer(tmp_path):
    blocks = re.findall(r"(?s)```sh\n(.*?)```", (PROJECT / "docs/start.md").read_text())
    installing, *later = blocks
    activate = installing.splitlines()[1]
    model = resources.model_for_agents("read", "path", "none.txt")
    files = {f"m-UD-Q{bits}_K_XL.gguf": model for bits in (2, 3, 4)}
    with ExitStack() as stack:
        hub = stack.enter_context(Hub(tmp_path, {"unsloth/Qwen3.6-35B-A3B-MTP-GGUF": files}))
        env = OFFLINE | {name: str(value) for name, value in hub.variables.items()}
        env |= {"HOME": str(tmp_path), "LLAMA_GATEWAY_ENGINE": str(resources.engine_with_card())}
        env |= {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(TOOLS / "wheels"), "PIP_COMPILE": "0"}
        env["PATH"] = f"{Path(sys.executable).resolve().parent}:{env['PATH']}"

        def run(script, folder=tmp_path):
            options = {"cwd": folder, "env": env, "stdin": subprocess.DEVNULL, "text": True}
            done = subprocess.run(["bash", "-ec", script], capture_output=True, **options)
            assert done.returncode == 0, done.stdout + done.stderr
            return done.stdout

        run(installing, PROJECT)
        said = ""
        for line in "".join(later).splitlines():
            if line.endswith("serve"):
                command = ["bash", "-c", f"{activate}; exec {line}"]
                stack.enter_context(Server(command, env, tmp_path / "log", tmp_path)).await_url()
            else:
                said += run(f"{activate}; {line}" + " -- -p Greetings" * ("launch" in line))
    for words in ("best quant that fits", GREETING, "claude-cli to qwen", "The GPU is free"):
        assert words in said
