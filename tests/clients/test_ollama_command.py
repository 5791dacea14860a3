"""The real `ollama` command."""

import subprocess
from pathlib import Path

import pytest

from tests.support.running import GREETING

pytestmark = pytest.mark.clients
OLLAMA = Path(__file__).parents[2] / ".tools/ollama/bin/ollama"


def test_list_show_run_stop_and_pull(serve, tmp_path):
    gateway = serve(ollama_listen="127.0.0.1:0")

    def ollama(*words):
        env = {"OLLAMA_HOST": gateway.ollama_url, "HOME": str(tmp_path), "OLLAMA_NO_CLOUD": "1"}
        done = subprocess.run([OLLAMA, *words], env=env, input="", capture_output=True, text=True)
        return done.stdout + done.stderr * bool(done.returncode)

    assert "tiny:coding" in ollama("list")
    assert "qwen35moe" in ollama("show", "tiny")
    assert GREETING in ollama("run", "tiny:latest", "hi")
    assert "tiny" in ollama("ps")
    assert "llama-gateway models add" in ollama("pull", "other")
    assert not ollama("stop", "tiny")
    gateway.await_status(state="stopped")
