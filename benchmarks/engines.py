"""Decoding SmolLM2 through the gateway on each engine, beside Ollama. Run: make bench-engines"""

import random
import statistics
import subprocess
import sys
import tarfile
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

from benchmarks.contenders import Contender
from llama_gateway.catalog.fallback import fetch_fallback
from llama_gateway.cli.tables import print_table
from tests.support import resources
from tests.support.running import (
    Gateway,
    config_of,
    environment,
    events_of,
    free_port,
    run_command,
    text_of,
)

OLLAMA = Path(__file__).parents[1] / ".tools/ollama/bin/ollama"
ROUNDS, TOKENS = 15, 96
PROMPT = "Tell a long story about a lighthouse keeper."


def ollama(folder):
    port = free_port()
    variables = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_NO_CLOUD": 1, "HOME": folder}
    server = Contender(folder, [OLLAMA, "serve"], port, "/api/version", **variables)
    (folder / "Modelfile").write_text(f"FROM {fetch_fallback()}\nPARAMETER num_thread 2\n")
    creating = [OLLAMA, "create", "tiny", "-f", folder / "Modelfile"]
    subprocess.run(creating, env=environment(folder, **variables), check=True, capture_output=True)
    return server


def gateway(folder, *, engine):
    config = config_of({"model": str(fetch_fallback()), "args": "-t 2"}, engine=engine)
    return Gateway(folder, config, XDG_CACHE_HOME=folder / "cache").ready()


def installed(folder):
    folder.mkdir()
    with tarfile.open(folder / "llama-1.0.0.tar.gz", "w:gz") as archive:
        archive.add(resources.engine(resources.NEWEST), "llama/llama-server")
    done = run_command(
        folder, "engine", "install", "llama-1.0.0.tar.gz", XDG_CACHE_HOME=folder / "cache"
    )
    assert done.returncode == 0, done.stderr
    return gateway(folder, engine=None)


def speed(server):
    """By the client's clock, from the first token to the last."""
    with server.stream(PROMPT, model="tiny", max_tokens=TOKENS, temperature=0) as lines:
        times = [time.perf_counter() for line in lines if text_of(events_of([line]))]
    assert len(times) > TOKENS // 2
    return (len(times) - 1) / (times[-1] - times[0])


def main():
    with tempfile.TemporaryDirectory() as name, ExitStack() as stack:
        folder, fallback = Path(name), str(resources.engine(resources.WITH_MTP))
        servers = {
            "Ollama": stack.enter_context(ollama(folder)),
            "gateway, installed 1.0.0": stack.enter_context(installed(folder / "new")),
            "gateway, conda-forge's": stack.enter_context(gateway(folder / "old", engine=fallback)),
        }
        speeds, shuffle = {name: [] for name in servers}, random.Random(1)
        for _ in range(ROUNDS + 1):
            for name in shuffle.sample(list(servers), len(servers)):
                speeds[name].append(speed(servers[name]))
    print_table(
        [
            {"": name, "tok/s": statistics.median(v[1:]), "least": min(v[1:]), "most": max(v[1:])}
            for name, v in speeds.items()
        ]
    )


if __name__ == "__main__":
    sys.exit(main())
