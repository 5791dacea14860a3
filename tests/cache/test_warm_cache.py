"""Success is judged by the next request's answer and what it read, never by a restore's 200."""

import os
import random
import signal
from itertools import islice

import pytest

from tests.support import resources
from tests.support.chats import ANSWERS, Chat, filler
from tests.support.running import GREETING, config_of, events_of, text_of, user, wait_for
from tests.support.samples import SAW_IMAGE, image, tool
from tests.support.secret_words import SecretWord, real_model

SYSTEM = filler("system", 1500)
A_TURN = 120
URGENT = {"X-Priority": "high"}


def unload(gateway, name="tiny"):
    assert gateway.http.post(f"/admin/models/{name}/unload").json()["state"] == "stopped"


@pytest.mark.parametrize(
    "model",
    [
        {},
        {"mtp": "off", "args": "--cache-ram 0"},
        {"mtp": "off", "slots": 2},
        {"default_mode": "thinking", "chat_template_kwargs": {"preserve_thinking": True}},
    ],
    ids=["one slot", "no RAM cache", "two slots", "thinking"],
)
def test_chats_with_one_system_prompt_stay_warm_through_everything(serve, model):
    models = {"tiny": model, "other": {}}
    limit = {"max_tokens": 80} if "default_mode" in model else {}
    chats = [Chat(n, ["[approve]", "[hello]"][n % 2], 900, SYSTEM, **limit) for n in range(4)]
    gateway = serve(models=models, engine=str(resources.engine_with_card()))
    firsts = [chat.turn(gateway) for chat in chats]
    assert max(firsts[2:]) < 900 + A_TURN
    for event in ("nothing", "title", "swap", "reload", "restart"):
        if event == "title":
            gateway.say("A title, please")
        elif event == "swap":
            gateway.say(model="other")
        elif event == "reload":
            config = config_of(models={"tiny": model | {"context": 9000}, "other": {}})
            gateway.write_config(config | {"engine": str(resources.engine_with_card())})
            gateway.await_status(context=9000)
        elif event == "restart":
            assert gateway.stop() == 0
            gateway = serve(models=models, engine=str(resources.engine_with_card()))
        for chat in chats:  # What is quicker read than saved is left out of files.
            assert chat.turn(gateway, 100) < 100 + 2 * A_TURN, (event, gateway.log)
    assert gateway.status()["restarts"] == 0


@pytest.mark.parametrize("path", ["/v1/messages", "/v1/responses", "/v1/completions"])
def test_every_dialect_is_kept(serve, path):
    def ask(gateway, *texts):
        roles = ["user", "assistant"] * 2
        messages = [{"role": role, "content": t} for role, t in zip(roles, texts, strict=False)]
        messages[-1]["content"] = [{"type": "text", "text": texts[-1]}]
        given = {"messages": messages, "input": messages, "prompt": " ".join(texts)}
        field = {"/v1/messages": "messages", "/v1/responses": "input"}.get(path, "prompt")
        assert gateway.http.post(path, json={field: given[field], "max_tokens": 4}).is_success
        return wait_for(lambda: gateway.http.get("/admin/requests").json()["requests"])[0]["tokens"]

    ask(gateway := serve(), SYSTEM)
    gateway.stop()
    assert ask(serve(), SYSTEM, "Hello", "again")["cached"] > 1480


def test_tool_loop_survives_unloads_with_and_without_use_between(serve, tmp_path):
    gateway, history = serve(), user(SYSTEM + "[tool]")
    for follower in ({"role": "tool", "content": "Sunny" * 30}, user("thanks")[0], None):
        reply = gateway.chat(messages=history, tools=[tool()])
        assert len(history) == 1 or reply["timings"]["cache_n"] > 1700
        history += [reply["choices"][0]["message"], follower]
        unload(gateway)
        gateway.http.post("/admin/models/tiny/load")
        unload(gateway)
    assert gateway.status()["restarts"] == 0


@pytest.mark.parametrize("place", ["system", "tools"])
def test_beginning_is_read_once_even_where_prompts_part_in_mid_message(serve, place):
    def session(gateway, folder, **more):
        text = f'{SYSTEM}é" {folder} {filler("rest", 300)}'
        tools = [{"type": "function", "function": {"name": "f", "description": text}}]
        fields = {"tools": tools} if place == "tools" else {"system": text}
        return Chat(folder, size=100, **fields).turn(gateway, **more)

    gateway = serve()
    whole = session(gateway, "/a")
    assert session(gateway, "/b") <= whole
    before = gateway.metric("gateway_tokens_total", kind="prefetched")
    assert session(gateway, "/c") < whole - 1430
    assert gateway.metric("gateway_tokens_total", kind="prefetched") - before < 20
    gateway.stop()
    assert session(serve(), "/d") < whole - 1430


def test_second_reading_of_a_paused_reply_is_counted(serve):
    gateway, asked = serve({"args": "--cache-ram 6"}), "[loop]" + filler("a", 900)
    with gateway.stream(asked, max_tokens=3000) as lines:
        seen = list(islice(lines, 200))
        gateway.say(headers=URGENT)
        assert text_of(events_of([*seen, *lines])) == "tick tock " * 1500
    assert gateway.metric("gateway_preemptions_total") == 1
    gateway.check_counters()


@pytest.mark.parametrize("victim", ["gateway", "engine"])
@pytest.mark.parametrize("ram_dir", ["/dev/shm", "off"])
def test_crash_without_warning_costs_the_last_turn_and_a_quarter(serve, victim, ram_dir):
    gateway, chats = serve(ram_dir=ram_dir), [Chat(name, size=4200) for name in "ab"]
    pid = gateway.process.pid if victim == "gateway" else gateway.status()["pid"]
    for size in (0, 2900, 300, 300):
        for chat in chats:
            chat.turn(gateway, size)
    os.kill(pid, signal.SIGKILL)
    gateway = serve(ram_dir=ram_dir) if victim == "gateway" else gateway
    assert max(chat.turn(gateway) for chat in chats) < 7900 / 4


def test_small_and_urgent_requests_cause_no_writes(serve):
    gateway, chat = serve(), Chat("a", size=4000)
    chat.turn(gateway)
    gateway.say()
    written = wait_for(lambda: gateway.metric("gateway_cache_written_bytes_total"))
    for n in range(4):
        gateway.say(filler(n, 500), headers=URGENT if n % 2 else None)
        assert chat.turn(gateway) < A_TURN
    assert gateway.metric("gateway_cache_written_bytes_total") == written


def test_paused_reading_of_a_beginning_gives_way_and_goes_on(serve):
    gateway, system = serve({"args": "-b 256"}), filler("long", 9000)
    Chat("a", size=900, system=f"{system} a {SYSTEM}").turn(gateway)
    messages = [{"role": "system", "content": f"{system} b {SYSTEM}"}, *user("[approve]")]
    with gateway.stream(messages=messages, return_progress=True) as lines:
        first = next(lines)
        assert gateway.say(headers={"X-Priority": "high"}) == GREETING
        events = events_of([first, *lines])
    assert (text_of(events), len({event["id"] for event in events})) == ("APPROVE", 1)
    assert gateway.metric("gateway_preemptions_total") == 1
    assert events[-1]["timings"]["prompt_n"] + events[-1]["timings"]["cache_n"] > 10500


def test_images_are_kept_where_the_engine_can(serve):
    model = {"mmproj": resources.model("mmproj"), "mtp": "off"}
    history = user([{"type": "text", "text": SYSTEM}, *image(512)])
    gateway = serve(model)
    history += [gateway.chat(messages=history)["choices"][0]["message"], *user("again")]
    assert gateway.say(filler("text", 900)) == GREETING
    gateway.stop()
    assert gateway.log.count("the warm cache cannot be saved") == (not resources.IS_NEWEST)
    reply = serve(model).chat(messages=history)
    assert reply["choices"][0]["message"]["content"] == SAW_IMAGE
    assert (reply["timings"]["prompt_n"] < A_TURN) == resources.IS_NEWEST


@pytest.mark.parametrize("slots", [1, 2])
def test_chat_that_parts_from_a_restored_one_is_not_answered_from_another(serve, slots):
    model, card = {"slots": slots, "mtp": "off"}, str(resources.engine_with_card())
    for question in ("one", "another", "a third"):
        gateway = serve(model, engine=card)
        messages = [{"role": "system", "content": f"[loop]{SYSTEM}"}, *user(question)]
        assert gateway.say(messages=messages, max_tokens=2) == "tick tock "
        gateway.stop()
    assert "restored" in gateway.log


@pytest.mark.parametrize(("seed", "mtp", "slots"), [(1, 2, 1), (2, "off", 1), (3, "off", 3)])
def test_no_order_of_events_gives_one_chat_anothers_answer(serve, background, seed, mtp, slots):
    chance, cues = random.Random(seed), list(ANSWERS)
    models = {"tiny": {"mtp": mtp, "slots": slots, "args": "--cache-ram 6"}, "other": {}}
    top = {"models": models, "engine": str(resources.engine_with_card())}
    gateway = serve(**top)
    chats = [Chat(n, cues[n % 3], 400, SYSTEM[: 700 + 150 * (n % 2)]) for n in range(6)]
    for _ in range(45):
        chat, other = chance.sample(chats, 2)
        match chance.choices(
            ["turn", "edit", "pause", "swap", "kill", "restart"], [9, 3, 2, 1, 1, 0.6]
        ):
            case ["edit"] if len(chat.history) > 3:
                del chat.history[chance.randrange(3, len(chat.history), 2) :]
            case ["pause"]:
                long = background(
                    gateway.say, "[loop]", max_tokens=300, headers={"X-Priority": "low"}
                )
                other.turn(gateway, headers={"X-Priority": "high"})
                chat.turn(gateway)
                assert long.result() == "tick tock " * 150
            case ["swap"]:
                gateway.say(model="other")
            case ["kill"] if pid := gateway.status()["pid"]:
                os.kill(pid, signal.SIGKILL)
            case ["restart"]:
                gateway.process.send_signal(chance.choice([signal.SIGTERM, signal.SIGKILL]))
                gateway.process.wait()
                gateway = serve(**top)
        chat.turn(gateway, chance.choice([5, 300]))
    assert gateway.metric("gateway_engine_restarts_total", reason="crash") == 0


@pytest.mark.timeout(900)
def test_restored_state_gives_a_cold_reads_probabilities(serve):
    gateway, chats = serve(real_model()), [SecretWord("apple"), SecretWord("river")]
    for chat in chats:
        chat.tell(gateway)
    gateway.stop()
    gateway = serve(real_model())
    assert chats[0].recall(gateway) != chats[1].recall(gateway)
