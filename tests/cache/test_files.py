"""The warm cache's files: what makes one a miss, their limits, and their privacy."""

import json
import os
import shutil
import stat
import time
import zlib

import pytest

from llama_gateway.cache.keys import state_key
from llama_gateway.cache.ledger import Ledger
from llama_gateway.cache.version_1 import old_key
from llama_gateway.catalog.profile import resolve_profile
from llama_gateway.config.loading import ConfigSource
from llama_gateway.config.values import GIB
from llama_gateway.engine.probe import probe_facts
from llama_gateway.stored import fingerprint
from tests.support import resources
from tests.support.chats import Chat, filler
from tests.support.facts import plan_of
from tests.support.held_disk import HeldDisk
from tests.support.running import BareEngine, config_of, run_command, user, wait_for


def files(tmp_path):
    return list(tmp_path.glob("state/*/warm-v*/*.slot"))


def command(gateway, *words):
    result = run_command(gateway.folder, "cache", *words, "--config", gateway.file)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("change", ["one byte", "cut", "record", "weights", "cache type", "build"])
def test_damaged_or_stale_file_is_a_miss(serve, tmp_path, change):
    shutil.copy(resources.model("mtp"), tmp_path / "m.gguf")
    chat, model, top = Chat("a"), {"model": "m.gguf"}, {}
    chat.turn(gateway := serve(model))
    gateway.stop()
    data, before = bytearray((file := files(tmp_path)[0]).read_bytes()), file.stat()
    data[len(data) // 2] ^= 1
    if change in ("one byte", "cut"):
        file.write_bytes(data[: 1000 if change == "cut" else None])
        os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))
    elif change == "record":
        file.with_suffix(".json").write_text('{"version": 2, "mo')
    elif change == "weights":
        shutil.copy(resources.model("mtp"), tmp_path / "m.gguf")
    elif change == "build":
        top["engine"] = str(resources.engine_with_card())
    else:
        model["args"] = "-ctk q8_0"
    assert chat.turn(serve(model, **top)) > 1500


def test_replaced_adapter_has_another_key(tmp_path):
    plan, keys = plan_of({"args": "--lora-scaled a.gguf:0.5"}), set()
    for content in (b"one", b"other"):
        (tmp_path / "a.gguf").write_bytes(content)
        keys.add(state_key("m", plan, tmp_path))
    assert len(keys) == 2


def test_copied_folder_is_checked_and_used(serve, tmp_path):
    (chat := Chat("a")).turn(gateway := serve())
    gateway.stop()
    shutil.copytree(tmp_path / "state", tmp_path / "copy")
    assert chat.turn(serve(state_dir="copy/llama-gateway")) < 100


def test_file_of_the_first_format_is_restored(serve, tmp_path):
    """Made as that release made it: up to the end of the last message."""
    (gateway := serve()).stop()
    settings = ConfigSource(gateway.file).load()
    model = settings.models["tiny"]
    facts = probe_facts(settings, model, resolve_profile(model, tmp_path, download=False))
    plan, history = facts.plan(facts.remembered()), user("[approve]" + filler("old", 1500))
    (folder := tmp_path / "state/llama-gateway/warm-v1").mkdir()
    with BareEngine(tmp_path, *plan.argv[1:], "--slot-save-path", folder) as bare:
        text = bare.chat(messages=history, path="/apply-template", add_generation_prompt=False)
        count = bare.chat(path="/completion", prompt=text["prompt"], n_predict=0)[
            "tokens_evaluated"
        ]
        bare.http.post("/slots/0?action=save", json={"filename": "a"})
    checksum = zlib.crc32((folder / "a").read_bytes())
    name = f"{old_key('tiny', plan)}-1-{fingerprint(history)}-{count}-{checksum:08x}.slot"
    (folder / "a").rename(folder / name)
    reply = serve().chat(messages=[*history, {"role": "assistant", "content": "x"}, *user("go")])
    assert (reply["choices"][0]["message"]["content"], reply["timings"]["cache_n"]) == (
        "APPROVE",
        count,
    )


def test_files_are_private_and_can_be_listed_and_cleared(serve, tmp_path):
    (chat := Chat("a")).turn(gateway := serve())
    (record,) = wait_for(lambda: list(tmp_path.glob("state/*/warm-v2/*.json")))
    modes = [
        stat.S_IMODE(path.stat().st_mode) for path in (record, *files(tmp_path), record.parent)
    ]
    assert modes == [0o600, 0o600, 0o700]
    (entry,) = json.loads(command(gateway, "list", "--json"))["entries"]
    assert (entry["model"], entry["bytes"]) == ("tiny", gateway.metric("gateway_cache_bytes"))
    assert filler("a", 12) not in record.read_text() + command(
        gateway, "list", "--url", gateway.url
    )
    chat.turn(gateway, 200)
    command(gateway, "clear")
    gateway.stop()
    assert (files(tmp_path), json.loads(command(gateway, "list", "--json"))["entries"]) == ([], [])


@pytest.mark.parametrize(
    ("model", "limits", "said"),
    [
        ({"warm_cache": False}, {}, ""),
        ({}, {"warm_cache": "600k"}, "no room"),
        ({}, {"warm_cache_writes": "600k"}, "warm_cache_writes"),
    ],
)
def test_nothing_is_kept_when_off_or_past_a_limit(serve, tmp_path, model, limits, said):
    gateway, chats = serve(model, limits=limits), [Chat(name) for name in "ab"]
    assert [chat.turn(gateway) > 100 for chat in chats * 2] == [True, True, False, False]
    gateway.stop()
    assert (files(tmp_path), said in gateway.log) == ([], True)


def test_unusable_files_go_first_and_then_one_shots(serve, tmp_path):
    (junk := tmp_path / "state/llama-gateway/warm-v2/junk.slot").parent.mkdir(parents=True)
    junk.write_bytes(bytes(900_000))
    limits, chat = {"warm_cache": "2MiB"}, Chat("a")
    gateway = serve(limits=limits)
    for one in (chat, chat, Chat("b"), Chat("c"), Chat("d")):
        one.turn(gateway)
    gateway.stop()
    assert not junk.exists() and sum(file.stat().st_size for file in files(tmp_path)) <= 2 * 2**20
    assert chat.turn(serve(limits=limits)) < 150


def test_old_files_go(serve, tmp_path):
    Chat("a").turn(gateway := serve())
    gateway.stop()
    os.utime(files(tmp_path)[0].with_suffix(".json"), (0, time.time() - 15 * 86400))
    serve()
    assert files(tmp_path) == []


def test_folder_that_cannot_be_written_loses_only_the_cache(serve, tmp_path):
    gateway, chats = serve(), [Chat(name) for name in "ab"]
    (folder := tmp_path / "state/llama-gateway/warm-v2").rmdir()
    folder.touch()
    for chat in chats * 2:
        chat.turn(gateway)
    assert (gateway.stop(), gateway.log.count("the warm cache cannot be saved")) == (0, 1)


def test_two_gateways_share_a_folder(serve):
    one, other, chats = serve(), serve(), [Chat(name) for name in "ab"]
    for gateway, chat in zip((one, other), chats, strict=True):
        chat.turn(gateway)
    assert (one.stop(), other.stop()) == (0, 0)
    gateway = serve()
    assert max(chat.turn(gateway) for chat in chats) < 100


@pytest.mark.parametrize("is_loaded", [True, False])
def test_switching_it_off_writes_nothing_and_removes_that_models_files(serve, tmp_path, is_loaded):
    gateway, chat = serve(models={"other": {}, "tiny": {}}), Chat("a", model="tiny")
    Chat("b", model="other").turn(gateway)
    gateway.say(model="tiny")
    (others,) = files(tmp_path)
    chat.turn(gateway)
    gateway.http.post("/admin/models/tiny/unload")
    if is_loaded:
        chat.turn(gateway, 200)
    saves = gateway.log.count("saved a conversation")
    gateway.write_config(config_of(models={"other": {}, "tiny": {"warm_cache": False}}))
    wait_for(lambda: files(tmp_path) == [others])
    gateway.stop()
    assert (files(tmp_path), gateway.log.count("saved a conversation")) == ([others], saves)


def test_saving_goes_on_when_the_clock_has_gone_back_since_a_clear(serve, tmp_path):
    gateway, chat = serve(), Chat("a")
    gateway.http.post("/admin/cache/clear")
    os.utime(tmp_path / "state/llama-gateway/warm-cleared", (0, time.time() + 86400))
    chat.turn(gateway)
    gateway.stop()
    assert chat.turn(serve()) < 100


@pytest.mark.only_on(resources.NEWEST)
@pytest.mark.parametrize("successor", ["same model", "other model"])
def test_files_that_a_killed_gateway_left_in_ram_are_taken_up(serve, tmp_path, successor):
    (ram := tmp_path / "ram").mkdir()
    top = {"ram_dir": str(ram), "models": {"tiny": {}, "other": {}}}
    gateway, chat = serve(**top), Chat("a", size=600, model="tiny")
    chat.turn(gateway)
    gateway.say()
    gateway.process.kill()
    gateway.process.wait()
    assert list(ram.glob("*/*.slot")) and not files(tmp_path)
    if successor == "other model":
        gateway = serve(**top | {"models": {"other": {}, "tiny": {}}})
        wait_for(lambda: files(tmp_path) and not list(ram.glob("*/*.slot")))
    else:
        gateway = serve(**top)
    assert chat.turn(gateway) < 100
    assert (gateway.stop(), list(ram.iterdir())) == (0, [])


def test_status_says_when_the_days_writes_run_low(serve, tmp_path):
    Ledger(tmp_path / "state/llama-gateway").add(75 * GIB, time.time())
    gateway = serve()
    said = run_command(tmp_path, "status", "--url", gateway.url).stdout
    assert "75%" in said and "limits.warm_cache_writes" in said


def test_slow_save_is_not_a_stall_and_a_clear_during_it_is_no_fault(serve, tmp_path, background):
    disk = HeldDisk(tmp_path)
    model = {"stall_timeout": 1, "env": disk.variables, "args": "--cache-ram 0"}
    gateway, chats = serve(model), [Chat(name, size=6000) for name in "ab"]
    for chat, is_cleared in zip(chats, (True, False), strict=True):
        with disk.holding():
            chat.turn(gateway)
            began = wait_for(lambda: disk.is_waited_for and time.monotonic())
            waiting = background(gateway.say)
            if is_cleared:
                gateway.http.post("/admin/cache/clear")
            else:
                wait_for(lambda: time.monotonic() > began + 4)  # noqa: B023 - called at once
        waiting.result()
    assert gateway.status()["restarts"] == 0
    assert (gateway.stop(), len(files(tmp_path)), "cannot be saved" in gateway.log) == (0, 1, False)
    assert chats[1].turn(serve(model)) < 100
