"""A generated day of coding agents: the gateway beside the bare engine. Run: make bench-day

It counts the prompt tokens that the engine reads, as a multiple of what a perfect cache would. The
tiny model reads a byte as a token, and sizes are a sixteenth of a real agent's.
"""

import os
import random
import sys
import tempfile
import time
from collections import Counter
from functools import partial
from pathlib import Path

from llama_gateway.cache.ledger import Ledger
from llama_gateway.cli.tables import print_table
from tests.support import resources
from tests.support.chats import filler
from tests.support.running import GREETING, BareEngine, Gateway, config_of, user
from tests.support.samples import NO_THINKING

SESSIONS, AT_ONCE, TURNS = 9, 3, 22
STALL = 256
AGENTS = {"first": 850, "second": 600}


def session(chance):
    """Each of its requests. Now and then the agent rewrites its last turn, or compacts."""

    def text(size):
        return filler(chance.random(), int(size))

    agent = chance.choice(list(AGENTS))
    system = {"role": "system", "content": filler(agent, AGENTS[agent]) + text(120)}
    history, requests = [system, *user(text(250))], [user("A title for " + text(40))]
    for _ in range(TURNS):
        requests.append(history)
        if (luck := chance.random()) < 0.02:
            history = [system, *user(text(400))]
            continue
        kept = [*history[:-1], *user(text(60))] if luck < 0.1 and len(history) > 2 else history
        reply = {"role": "assistant", "content": text(chance.uniform(5, 60))}
        history = [*kept, reply, *user(text(5 + chance.expovariate(1 / 110)))]
    return requests


def generate(seed):
    chance, day = random.Random(seed), []
    waiting, active = [session(chance) for _ in range(SESSIONS)], []
    while waiting or active:
        while waiting and len(active) < AT_ONCE:
            active.append(waiting.pop())
        current, burst = chance.choice(active), chance.randint(1, 4)
        day += current[:burst]
        del current[:burst]
        active = list(filter(None, active))
    for share, event in ((0.75, "restart"), (0.5, "crash"), (0.25, "restart")):
        day.insert(int(share * len(day)), event)
    return day


def replay(day, start):
    totals, earlier, server = Counter(), [], start()
    for step in [*day, "end"]:
        if isinstance(step, str):
            if step == "crash":
                time.sleep(2)
            if isinstance(server, Gateway):
                totals["prefetched"] += server.metric("gateway_tokens_total", kind="prefetched")
            if step == "crash":
                server.process.kill()
            server.stop()
            server = step != "end" and start()
            continue
        reply = server.chat(messages=step, max_tokens=8, **NO_THINKING)
        assert reply["choices"][0]["message"]["content"] == GREETING
        text = server.chat(messages=step, path="/apply-template", **NO_THINKING)["prompt"]
        tokens = server.http.post("/tokenize", json={"content": text}).json()["tokens"]
        shared = (len(os.path.commonprefix([tokens, e])) for e in earlier)  # noqa: RUF071 - lists
        new = len(tokens) - max(shared, default=0)
        earlier.append(tokens)
        read = reply["timings"]["prompt_n"]
        totals.update(ideal=new, read=read, stalls=int(read - new > STALL))
    return totals


def main(seeds):
    flags = ["-m", resources.model("mtp"), "-c", 32768, "-np", 1, "-t", 1]
    flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", 2]
    contenders = {
        "bare engine": lambda folder: BareEngine(folder, *flags),
        "bare engine, -sps 0": lambda folder: BareEngine(folder, *flags, "-sps", 0),
        "gateway": lambda folder: Gateway(folder, config_of()).ready(),
    }
    rows = []
    for name, start in contenders.items():
        totals, written = Counter(), 0
        for seed in seeds:
            with tempfile.TemporaryDirectory() as folder:
                totals += replay(generate(seed), partial(start, Path(folder)))
                written += Ledger(Path(folder, "state/llama-gateway")).last_day(time.time())
        rows.append(
            {
                "": name,
                "read / ideal": f"{totals['read'] / totals['ideal']:.2f}",
                "stalls a day": totals["stalls"] / len(seeds),
                "prefetched / ideal": f"{totals['prefetched'] / totals['ideal']:.2f}",
                "MB written a day": written / 1e6 / len(seeds),
            }
        )
    print_table(rows)


if __name__ == "__main__":
    main(list(map(int, sys.argv[1:])) or [1, 2, 3])
