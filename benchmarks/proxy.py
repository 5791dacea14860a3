"""What each proxy costs. Run: make bench"""

import asyncio
import statistics
import sys
import tempfile
import time
from contextlib import ExitStack
from pathlib import Path

import aiohttp
import orjson
import uvloop

from benchmarks import contenders
from benchmarks.upstream import token
from llama_gateway.catalog.fallback import fetch_fallback
from llama_gateway.cli.tables import print_table
from llama_gateway.dialects.wire import EventParser
from tests.support import resources
from tests.support.running import GREETING, text_of

HEADERS = {"Authorization": f"Bearer {contenders.KEY}", "Content-Type": "application/json"}
DIRECT = "direct"


def conversation(size):
    """Turns of 1 KB, as an agent's history has."""
    turns = [
        {"role": ("user", "assistant")[n % 2], "content": "A line of text.\n" * 60}
        for n in range(size // 2000 * 2)
    ]
    return [*turns, {"role": "user", "content": "hi"}]


def request(size=0, **fields):
    return orjson.dumps({"model": contenders.MODEL, "messages": conversation(size), **fields})


def scripted_text(count):
    return "".join(map(token, range(count)))


async def call(session, server, body, expected=None):
    """Milliseconds to the first token, or to all of an unstreamed reply; and the last event."""
    began, first = time.perf_counter(), None
    url = f"http://127.0.0.1:{server.port}/v1/chat/completions"
    async with session.post(url, data=body, headers=HEADERS) as response:
        assert response.status == 200, await response.text()
        if response.content_type == "application/json":
            events = [orjson.loads(await response.read())]
            first, text = time.perf_counter(), events[0]["choices"][0]["message"]["content"]
        else:
            parser, events = EventParser(), []
            async for data in response.content.iter_any():
                events += parser.feed(data)
                first = first or (text_of(events) and time.perf_counter())
            assert parser.done
            text = text_of(events)
    assert expected in (None, text), f"an incomplete reply: {text[-80:]!r}"
    return 1000 * (first - began), events[-1]


async def added(session, servers, body, expected, rounds):
    """Each one's median over the direct call's. They take turns, so that drift falls on all."""
    times = {name: [] for name in servers}
    for _ in range(rounds):
        for name, server in servers.items():
            elapsed, _ = await call(session, server, body, expected)
            times[name].append(elapsed)
            await asyncio.sleep(0.02 if name == "LiteLLM" else 0.002)  # Work that follows a reply.
    medians = {name: statistics.median(values[rounds // 10 :]) for name, values in times.items()}
    return {
        name: f"{median - medians[DIRECT]:+.2f}" if name != DIRECT else f"{median:.2f}"
        for name, median in medians.items()
    }


async def cpu_per_token(session, server, streams, tokens, pause):
    """Microseconds. Tokens are paced, so that each comes in a read of its own, as real ones do."""
    body, before = request(max_tokens=tokens, stream=True, user=str(pause)), server.cpu_seconds()
    await asyncio.gather(
        *(call(session, server, body, scripted_text(tokens)) for _ in range(streams))
    )
    return 1e6 * (server.cpu_seconds() - before) / (streams * tokens)


def show(title, columns):
    print(f"\n{title}")
    names = dict.fromkeys(name for column in columns.values() for name in column)
    print_table(
        [{"": name, **{key: column.get(name) for key, column in columns.items()}} for name in names]
    )


async def over_scripted(session, folder, start):
    upstream = start(contenders.scripted(folder))
    model = {"model": resources.model("mtp"), "slots": 32}
    proxies = {
        "nginx": start(contenders.nginx(folder, upstream, keepalive=True)),
        "LiteLLM": start(contenders.litellm(folder, upstream)),
        "gateway": start(contenders.gateway(folder, model, is_scripted=True)),
    }
    servers, text = {DIRECT: upstream, **proxies}, scripted_text(4)
    columns = {
        "small, ms": await added(session, servers, request(max_tokens=4), text, 300),
        "first token, ms": await added(
            session, servers, request(max_tokens=4, stream=True), text, 300
        ),
        "500 KB, ms": await added(session, servers, request(500_000, max_tokens=4), text, 60),
    }
    for streams, tokens, pause in ((1, 500, 2), (32, 150, 20)):
        rounds = [
            {
                name: await cpu_per_token(session, server, streams, tokens, pause)
                for name, server in proxies.items()
            }
            for _ in range(5)
        ]
        columns[f"CPU/token x{streams}, us"] = {
            name: statistics.median(r[name] for r in rounds) for name in proxies
        }
    columns["RSS, MiB"] = {
        name: server.own.memory_info().rss / 2**20 for name, server in proxies.items()
    }
    columns["start, s"] = {name: f"{server.start_seconds:.2f}" for name, server in proxies.items()}
    show("Over a scripted upstream", columns)
    pair = {DIRECT: upstream, "gateway": proxies["gateway"]}
    sizes = {f"{mb} MB, ms": request(int(mb * 1e6), max_tokens=4) for mb in (0.5, 1, 2.5, 5)}
    show(
        "By request size",
        {name: await added(session, pair, body, text, 30) for name, body in sizes.items()},
    )


async def over_tiny_model(session, folder, start):
    model, flags = resources.model("plain"), ["-c", 4096, "-np", 1, "-t", 1, "-cram", 0]
    bare = start(contenders.engine(folder, ["-m", model, *flags]))
    servers = {
        DIRECT: bare,
        "router mode": start(contenders.router(folder, model, flags)),
        # The engine closes a connection that has streamed, though it offers to keep it.
        "nginx": start(contenders.nginx(folder, bare, keepalive=False)),
        "LiteLLM": start(contenders.litellm(folder, bare)),
        "gateway": start(
            contenders.gateway(folder, {"model": model, "context": 4096, "args": "-t 1 -cram 0"})
        ),
    }
    fields = {"max_tokens": 8, "temperature": 0, "chat_template_kwargs": {"enable_thinking": False}}
    columns = {
        "small, ms": await added(session, servers, request(**fields), GREETING, 200),
        "first token, ms": await added(
            session, servers, request(**fields, stream=True), GREETING, 200
        ),
    }
    router = {"router mode": servers["router mode"]}
    columns["RSS, MiB"] = {
        name: server.own.memory_info().rss / 2**20 for name, server in router.items()
    }
    columns["start, s"] = {name: f"{server.start_seconds:.2f}" for name, server in router.items()}
    show("Over the real engine, with the tiny model", columns)


async def decode_speed(session, folder, start):
    model = str(fetch_fallback())
    servers = {
        DIRECT: start(contenders.engine(folder, ["-m", model, "-c", 8192, "-np", 1, "-t", 2])),
        "gateway": start(contenders.gateway(folder, {"model": model, "args": "-t 2"})),
    }
    body = request(max_tokens=64, temperature=0, ignore_eos=True, stream=True)
    speeds = {name: [] for name in servers}
    for turn in range(40):
        for name, server in list(servers.items())[:: 1 if turn % 2 else -1]:
            timings = (await call(session, server, body))[1]["timings"]
            assert timings["predicted_n"] == 64
            speeds[name].append(timings["predicted_per_second"])
    medians = {name: statistics.median(values) for name, values in speeds.items()}
    columns = {
        "tok/s": {name: f"{median:.2f}" for name, median in medians.items()},
        "range": {name: f"{min(values):.2f}-{max(values):.2f}" for name, values in speeds.items()},
        "share": {name: f"{median / medians[DIRECT]:.1%}" for name, median in medians.items()},
    }
    show("Decoding SmolLM2 on all cores", columns)


async def main(names):
    for part in (over_scripted, over_tiny_model, decode_speed):
        if part.__name__ in names or not names:
            with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
                # The real engine closes a connection that has streamed, so there none is reused.
                connector = aiohttp.TCPConnector(force_close=part is not over_scripted)
                async with aiohttp.ClientSession(connector=connector) as session:
                    await part(session, Path(folder), stack.enter_context)


if __name__ == "__main__":
    uvloop.run(main(sys.argv[1:]))
