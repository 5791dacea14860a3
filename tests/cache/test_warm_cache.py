"""Success is judged by the next request's cache_n, never by the restore's 200."""

import shutil
import stat

import pytest

from tests.support import resources
from tests.support.running import GREETING, config_of, user, wait_for
from tests.support.samples import tool

LONG = "x" * 2500


def turn(gateway, history, text, **fields):
    history += user(text) if isinstance(text, str) else [text]
    reply = gateway.chat(messages=history, **fields)
    history.append(reply["choices"][0]["message"])
    return reply["timings"]["cache_n"]


def files(tmp_path):
    return list(tmp_path.glob("state/**/*.slot"))


def reload(gateway):
    assert gateway.http.post("/admin/models/tiny/unload").json()["state"] == "stopped"


@pytest.mark.parametrize("mode", ["instruct", "thinking"])
@pytest.mark.parametrize(
    "model", [{}, {"mtp": "off", "chat_template_kwargs": {"preserve_thinking": True}}]
)
def test_costliest_conversation_survives_a_restart(serve, tmp_path, model, mode):
    history, gateway = [], serve(model)
    turn(gateway, history, "[approve]" + LONG, model=f"tiny:{mode}")
    turn(gateway, history, "more", model=f"tiny:{mode}")
    gateway.say("y" * 400)
    assert gateway.stop() == 0
    (file,) = files(tmp_path)
    assert [stat.S_IMODE(path.stat().st_mode) for path in (file, file.parent)] == [0o600, 0o700]
    gateway = serve(model)
    gateway.say("a title, please")
    assert turn(gateway, history, "again", model=f"tiny:{mode}") > 2500
    assert history[-1]["content"] == "APPROVE"  # The cue was only in the restored state.


@pytest.mark.parametrize("slots", [1, 2])
def test_chat_that_parts_from_a_restored_one_is_not_answered_from_the_proof(serve, slots):
    def ask(gateway, question):
        system = {"role": "system", "content": "[loop]" + "s" * 1500}
        return gateway.say(messages=[system, *user(question)], max_tokens=2)

    model, card = {"slots": slots, "mtp": "off"}, str(resources.engine_with_card())
    gateway = serve(model, engine=card)
    assert ask(gateway, "one") == "tick tock "
    gateway.stop()
    gateway = serve(model, engine=card)
    assert (ask(gateway, "another"), "restored" in gateway.log) == ("tick tock ", True)


def test_tool_loop_survives_unloads_with_and_without_use_between(serve, tmp_path):
    history, gateway = [], serve()
    turn(gateway, history, LONG + "[tool]", tools=[tool()])
    reload(gateway)
    gateway.http.post("/admin/models/tiny/load")
    reload(gateway)
    assert turn(gateway, history, {"role": "tool", "content": "Sunny"}, tools=[tool()]) > 2700
    reload(gateway)
    assert turn(gateway, history, "thanks", tools=[tool()]) > 2700
    assert (len(files(tmp_path)), gateway.status()["restarts"]) == (1, 0)


def test_same_request_again_is_a_hit_and_is_not_saved_twice(serve):
    gateway = serve()
    reused = []
    for _ in range(3):
        reused.append(gateway.chat(LONG)["timings"]["cache_n"] > 2500)
        reload(gateway)
    assert (reused, gateway.log.count("saved a conversation")) == ([False, True, True], 1)


def test_each_slot_keeps_a_conversation(serve):
    gateway, histories = serve({"slots": 2}), {"a": [], "b": []}
    for letter, history in histories.items():
        turn(gateway, history, letter * 1500)
    reload(gateway)
    assert all(turn(gateway, history, "again") > 1500 for history in histories.values())


@pytest.mark.parametrize("change", ["one byte", "other weights", "cache type"])
def test_damaged_or_stale_file_is_a_miss(serve, tmp_path, change):
    shutil.copy(resources.model("mtp"), tmp_path / "m.gguf")
    history, model = [], {"model": "m.gguf"}
    gateway = serve(model)
    turn(gateway, history, LONG)
    gateway.stop()
    if change == "one byte":
        data = bytearray((file := files(tmp_path)[0]).read_bytes())
        data[-9] ^= 1
        file.write_bytes(data)
    elif change == "other weights":
        shutil.copy(resources.model("mtp"), tmp_path / "m.gguf")
    else:
        model["args"] = "-ctk q8_0"
    assert (turn(serve(model), history, "again"), history[-1]["content"]) == (0, GREETING)


@pytest.mark.parametrize(
    ("model", "top"), [({"warm_cache": False}, {}), ({}, {"limits": {"warm_cache": "600k"}})]
)
def test_nothing_is_kept_when_off_or_over_the_cap(serve, tmp_path, model, top):
    gateway = serve(model, **top)
    gateway.say(LONG)
    gateway.stop()
    assert list(tmp_path.glob("state/*/warm*/*")) == []


@pytest.mark.parametrize("is_loaded", [True, False])
def test_switching_it_off_writes_nothing_and_removes_that_models_files(serve, tmp_path, is_loaded):
    gateway = serve(models={"other": {}, "tiny": {}})
    gateway.say(LONG, model="other")
    gateway.say(LONG, model="tiny")
    (others,) = files(tmp_path)
    reload(gateway)
    if is_loaded:
        gateway.say(LONG + "more", model="tiny")
    saves = gateway.log.count("saved a conversation")
    gateway.write_config(config_of(models={"other": {}, "tiny": {"warm_cache": False}}))
    wait_for(lambda: files(tmp_path) == [others])
    gateway.stop()
    assert (files(tmp_path), gateway.log.count("saved a conversation")) == ([others], saves)


def test_engine_that_cannot_save_is_mentioned_once(serve):
    gateway = serve({"mmproj": resources.model("mmproj"), "mtp": "off"})
    for _ in range(2):
        assert gateway.say(LONG[:500]) == GREETING
        reload(gateway)
    assert gateway.log.count("the warm cache cannot be saved") == 1
