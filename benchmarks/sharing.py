"""Sharing one slot: the gateway beside the bare engine. Run: python -m benchmarks.sharing [PART]"""

import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice
from pathlib import Path

from llama_gateway.catalog.fallback import fetch_fallback
from tests.support import resources
from tests.support.running import BareEngine, Gateway, config_of, events_of, text_of, user
from tests.support.samples import NO_THINKING

URGENT = {"X-Priority": "high"}
GREEDY = {"temperature": 0, "presence_penalty": 0}
PAUSE_POINTS = 50
TWO_THREADS = "-t 2"
SMOL_PROMPTS = [
    "Tell a long story about a lighthouse keeper.",
    "Write a Python class for a bank account, with comments.",
    "List ten facts about the Moon, one on each line.",
    "Explain step by step how to multiply 48 by 37.",
    "Write a letter in French to a friend about your holiday.",
]


def smol_gateway(folder):
    return Gateway(folder, config_of({"model": str(fetch_fallback()), "args": TWO_THREADS})).ready()


def urgent_wait(server):
    """Seconds for an 8-token check that arrives just after a 1,000-token answer has begun."""
    with (
        ThreadPoolExecutor() as pool,
        server.stream(SMOL_PROMPTS[0], max_tokens=1000, ignore_eos=True) as lines,
    ):
        for _ in range(10):
            next(lines)
        rest = pool.submit(list, lines)
        began = time.perf_counter()
        server.chat("Is water wet?", max_tokens=8, ignore_eos=True, headers=URGENT)
        waited = time.perf_counter() - began
        assert events_of(rest.result())[-1]["timings"]["predicted_n"] == 1000
    return waited


def urgent(folder):
    with BareEngine(folder, "-m", fetch_fallback(), "-np", 1, *TWO_THREADS.split()) as bare:
        alone = urgent_wait(bare)
    with smol_gateway(folder) as gateway:
        ours = urgent_wait(gateway)
    print(f"urgent check, SmolLM2: bare {alone:.2f} s, gateway {ours:.2f} s (1/{alone / ours:.0f})")


def said(events):
    return text_of(events, "reasoning_content"), text_of(events)


def resumed_alike(gateway, cases):
    """Of the first 50 cases in which a pause happens, how many give the uninterrupted text."""
    expected, alike = {}, []

    def generate(prompt, fields, point=0):
        # Rounding depends on how a prompt was batched, so every run starts from the same reading.
        gateway.chat(prompt, **fields | {"max_tokens": 2, "cache_prompt": False})
        with gateway.stream(prompt, **GREEDY, **fields) as lines:
            first = list(islice(lines, point))
            if point:
                gateway.chat("Yes or no?", max_tokens=2, headers=URGENT)
            return said(events_of([*first, *lines]))

    for prompt, fields, point in cases:
        expected[prompt] = expected.get(prompt) or generate(prompt, fields)
        pauses = gateway.metric("gateway_preemptions_total")
        text = generate(prompt, fields, point)
        if gateway.metric("gateway_preemptions_total") > pauses:
            alike.append(text == expected[prompt])
        if len(alike) == PAUSE_POINTS:
            break
    return f"{sum(alike)} of {len(alike)}"


def resume(folder):
    fields = {"model": "tiny:thinking", "max_tokens": 600, "thinking_budget_tokens": 400}
    for mtp in (2, "off"):
        with Gateway(folder, config_of({"mtp": mtp})).ready() as gateway:
            cases = [("[loop]", fields, 2 + 37 * n % 560) for n in range(200)]
            print(
                f"resumed text is identical, tiny model, mtp {mtp}: {resumed_alike(gateway, cases)}"
            )
    with smol_gateway(folder) as gateway:
        cases = [(p, {"max_tokens": 80}, point) for point in range(2, 76, 7) for p in SMOL_PROMPTS]
        print(f"resumed text is identical, SmolLM2: {resumed_alike(gateway, cases)}")


def next_turn(server, history):
    """Seconds to the first token of one more turn, and the share of the prompt that was reused."""
    history += user("Go on." if history else "A long file. " * 385)
    began = time.perf_counter()
    with server.stream(messages=history, **NO_THINKING) as lines:
        first = next(line for line in lines if line.startswith("data"))
        waited = time.perf_counter() - began
        events = events_of([first, *lines])
    thought, answer = said(events)
    history.append({"role": "assistant", "content": answer, "reasoning_content": thought})
    cached, read = (events[-1]["timings"][key] for key in ("cache_n", "prompt_n"))
    return f"{waited:.2f} s, {cached / (cached + read):.1%} of {cached + read} reused"


def check_during_a_reply(gateway, history):
    """Seconds for an urgent check that pauses this chat's reply, and for that reply's restore."""
    with gateway.stream(messages=[*history, *user("[loop]")], max_tokens=60) as lines:
        list(islice(lines, 10))
        began = time.perf_counter()
        gateway.chat(max_tokens=8, headers=URGENT)
        waited = time.perf_counter() - began
        assert events_of(lines)[-1]["timings"]["predicted_n"] == 60
    assert gateway.metric("gateway_preemptions_total") == 1
    paused, check = gateway.http.get("/admin/requests").json()["requests"][:2]
    saving, restoring = (row["phases"]["restoring"] for row in (check, paused))
    return f"{waited:.2f} s, of which {saving:.2f} s saving; {restoring:.2f} s to go on"


def warm(folder):
    """With states of the 35B's size. That model reads slowly, so this takes some minutes."""
    model, history = resources.sized_model("full"), []
    flags = ["-m", model, "-c", 32768, "-np", 1, *TWO_THREADS.split()]
    flags += ["--spec-type", "draft-mtp", "--spec-draft-n-max", 2]
    config = config_of(models={"tiny": {"model": model, "args": TWO_THREADS}, "other": {}})

    def patient(server):
        server.http.timeout = 1800
        return server

    with patient(Gateway(folder, config).ready()) as gateway:
        next_turn(gateway, history)
    with patient(BareEngine(folder, *flags)) as bare:
        print("bare engine, restarted:", next_turn(bare, list(history)))
    with Gateway(folder, config).ready() as gateway:
        print(f"a file of {gateway.metric('gateway_cache_bytes') / 2**20:.0f} MiB")
        print("gateway, restarted:", next_turn(gateway, history))
        gateway.say(model="other")
        gateway.http.post("/admin/models/tiny/load")
        print("gateway, swapped out and in:", next_turn(gateway, history))
        print("an urgent check during its reply:", check_during_a_reply(gateway, history))


if __name__ == "__main__":
    for part in (urgent, resume, warm):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            with tempfile.TemporaryDirectory() as scratch:
                part(Path(scratch))
