"""Sends one person's hour to the gateway and to the bare engine, and counts what each reads."""

from tests.support import resources, workloads
from tests.support.running import BareEngine, Gateway, config_of

CONTEXT = 16384
SET_UPS = {
    "files in RAM": {},
    "no tmpfs": {"ram_dir": "off"},
    "no files": {"warm_cache": False},
    "two slots": {"slots": 2},
    "one context": {"slots": 2, "args": "--kv-unified"},
}


def read_for(server, requests):
    """By the engine's counter. How far a prefill gets after Esc is a race, so it counts whole."""
    total, before = 0, workloads.tokens_read(server)
    for request in requests:
        answer, after = request.send(server), workloads.tokens_read(server)
        whole = answer["total"] - answer["cache"] if request.leaves == "prefill" else 0
        total, before = total + max(after - before, whole), after
    return total


def read_by_bare_engine(folder, requests, model, args, set_up):
    keys = SET_UPS[set_up]
    slots = keys.get("slots", 1)
    flags = f"-m {model} -c {CONTEXT * slots} -np {slots} -t 1 -sps 0 --metrics {args}"
    drafts = "--spec-type draft-mtp --spec-draft-n-max 2"
    words = f"{flags} {drafts} {keys.get('args', '')}".split()
    with BareEngine(folder, *words, engine=resources.engine()) as bare:
        return read_for(bare, requests)


def read_through_gateway(folder, requests, model, args, set_up):
    keys = {"model": model, "context": CONTEXT} | SET_UPS[set_up]
    keys["args"] = f"{args} {keys.get('args', '')}"
    top = {"ram_dir": keys.pop("ram_dir")} if "ram_dir" in keys else {}
    with Gateway(folder / set_up, config_of(keys, **top)).ready() as gateway:
        read = read_for(gateway, requests)
        gateway.check_counters()
        assert "Traceback" not in gateway.log, gateway.log
        return read
