"""What an agent changes behind the model's back, judged by what the real engine reads."""

import pytest

from tests.support.chats import filler
from tests.support.running import GREETING, run_command, user, wait_for
from tests.support.samples import WEATHER_SCHEMA, tool

A_NOTE = 350
RULES = "\n".join(filler(n, 60) for n in range(20))


def described(name, description):
    return {"type": "function", "function": tool(name)["function"] | {"description": description}}


TOOLS = [
    described("get_weather", f"Gives the weather.\n{RULES[:200]}"),
    described("other", "Waits."),
]


class Agent:
    """A conversation of over 5,000 tokens, whose system message has a date."""

    def __init__(self, gateway, size=4000, opening="", **fields):
        self.gateway, self.fields = gateway, {"tools": TOOLS, **fields}
        self.system, self.history = f"Today is Monday.\n{RULES}", []
        self.turn(f"{opening}Begin.")
        self.turn(filler("file", size))

    def request(self, text, **more):
        system = {"role": "system", "content": more.pop("system", self.system)}
        return {"messages": [system, *self.history, *user(text)], **self.fields | more}

    def turn(self, text="Go on.", **more):
        """The tokens that were read."""
        self.sent = self.request(text, **more)
        reply = self.gateway.chat(**self.sent)
        self.history += [*user(text), reply["choices"][0]["message"]]
        self.prompt_tokens = reply["usage"]["prompt_tokens"]
        return reply["timings"]["prompt_n"]

    def prompt(self, **more):
        return self.gateway.chat(path="/apply-template", **self.request("Next.", **more))["prompt"]


def test_changed_line_is_told_once_keeps_its_place_and_survives_a_restart(serve):
    agent = Agent(serve())
    agent.system = agent.system.replace("Monday", "Tuesday")
    counted = agent.gateway.chat(path="/chat/completions/input_tokens", **agent.request("Go on."))
    assert agent.turn() < A_NOTE and counted["input_tokens"] == agent.prompt_tokens
    assert agent.turn() < 60
    agent.gateway.stop()
    agent.gateway = serve()
    assert agent.turn() < A_NOTE
    prompt = agent.prompt()
    assert prompt.count("Today is Tuesday.") == 1
    assert prompt.index("Monday") < prompt.index(filler("file", 99)) < prompt.index("Tuesday")
    agent.system = agent.system.replace("Tuesday", "Monday")
    assert agent.turn() < A_NOTE and "again as it was first given" in agent.prompt()


def test_rewind_to_before_a_note_tells_the_change_again(serve):
    agent = Agent(serve())
    agent.system = agent.system.replace("Monday", "Tuesday")
    agent.turn()
    del agent.history[-2:]
    assert agent.turn("Something else.") < A_NOTE and agent.prompt().count("Tuesday") == 1


@pytest.mark.parametrize("case", ["short", "wholly new", "off", "cleared", "lost", "another key"])
def test_clients_own_text_is_sent(serve, tmp_path, case):
    top, keys = {"api_keys": ["unused", "other"]}, {"steady_prompt": case != "off"}
    keys["warm_cache"] = case != "lost"
    agent = Agent(serve(keys, **top), size=100 if case == "short" else 4000)
    agent.system = f"Today is Tuesday.\n{filler('new', 1200) if case == 'wholly new' else RULES}"
    if case == "cleared":
        wait_for(lambda: list(tmp_path.glob("state/*/conversations/*.json")))
        run_command(tmp_path, "cache", "clear", "--config", agent.gateway.file)
        assert not list(tmp_path.glob("state/*/conversations/*.json"))
    elif case == "lost":
        agent.gateway.http.post("/admin/models/tiny/unload")
        assert not list(tmp_path.glob("state/*/conversations"))
    elif case == "another key":
        agent.gateway.http.headers["Authorization"] = "Bearer other"
    prompt = agent.prompt()
    assert agent.system in prompt and "Monday" not in prompt


def test_order_of_tools_and_keys_costs_nothing(serve):
    agent = Agent(serve(), size=100)
    turned = dict(reversed(WEATHER_SCHEMA.items()))
    tools = [t | {"function": t["function"] | {"parameters": turned}} for t in reversed(TOOLS)]
    assert agent.turn(tools=tools) < 60


def test_changed_tools_cost_a_note_and_the_clients_are_enforced(serve):
    agent = Agent(serve())
    assert agent.turn(tools=[described("get_weather", "Gives rain."), TOOLS[1]]) < 2 * A_NOTE
    assert agent.turn("[tool]", tools=TOOLS[1:]) < A_NOTE
    assert agent.history[-1]["tool_calls"][0]["function"]["name"] == "other"
    counting = {"type": "object", "properties": {"n": {"type": "integer"}}, "required": ["n"]}
    agent.history[-1] = {"role": "assistant", "content": "Called."}
    assert agent.turn("[tool]", tools=[tool("other", counting)]) < 2 * A_NOTE
    assert agent.history[-1]["tool_calls"][0]["function"]["arguments"] == '{"n":0}'
    agent.history[-1] = {"role": "assistant", "content": "Called."}
    assert agent.turn("[tool]", tools=None) < A_NOTE
    assert (
        "tool_calls" not in agent.history[-1] and "<tool_call>" not in agent.history[-1]["content"]
    )


def test_reminder_that_changes_costs_a_note_but_a_users_edit_is_read(serve):
    agent = Agent(serve(), size=5000, opening="<system-reminder>\nPlan only.\n</system-reminder>")
    agent.history[0] = user("Begin.")[0]
    assert agent.turn() < A_NOTE and agent.prompt().count("Plan only.") == 2
    agent.history[0] = user("Begin again.")[0]
    assert agent.turn() > 5000 and "Plan only." not in agent.prompt()


def test_reminder_that_moves_to_the_newest_turn_is_withdrawn_only_once_it_is_gone(serve):
    reminder = "<system-reminder>\nPlan only.\n</system-reminder>"
    agent = Agent(serve(), size=5000, opening=reminder)
    agent.history[0] = user("Begin.")[0]
    assert agent.turn(f"{reminder}Go on.") < A_NOTE
    assert "no longer" not in agent.gateway.chat(path="/apply-template", **agent.sent)["prompt"]
    agent.history[-2] = user("Go on.")[0]
    assert agent.turn() < A_NOTE and "no longer apply:\nPlan only.\n" in agent.prompt()


@pytest.mark.parametrize(
    ("system", "priority", "mode"),
    [
        ("You are now acting as the managed memory extraction subagent.", "low", "instruct"),
        ("You are the component that summarizes a conversation.", "normal", "coding"),
    ],
)
def test_side_request_reads_only_its_instruction(serve, system, priority, mode):
    agent = Agent(serve(), size=5000, model="tiny:coding")
    side = agent.request("Do it now.", system=system, tools=TOOLS[1:])
    assert system in agent.gateway.chat(path="/apply-template", **side)["prompt"]
    assert agent.gateway.chat(**side)["timings"]["prompt_n"] < A_NOTE
    row = agent.gateway.http.get("/admin/requests").json()["requests"][0]
    assert (row["priority"], row["mode"]) == (priority, mode)
    assert agent.turn() < A_NOTE + 320 and system not in agent.prompt()


def test_side_request_goes_on_from_its_own_kind_when_little_has_been_said_since(serve):
    agent = Agent(serve(), size=3500)
    system = f"You are now acting as the managed memory extraction subagent.\n{filler('how', 3500)}"
    agent.gateway.chat(**agent.request("Do it now.", system=system))
    for number in range(4):
        agent.turn(filler(f"turn {number}", 250))
    again = agent.gateway.chat(**agent.request("Do it now.", system=system))
    assert again["timings"]["prompt_n"] < 2500
    row = agent.gateway.http.get("/admin/requests").json()["requests"][0]
    assert row["cache_reason"] == "history-changed", row["cache_detail"]


def test_safety_check_pauses_a_reply_and_a_turn_pauses_a_suggestion(serve):
    gateway = serve()
    check = [{"role": "system", "content": "You are a security classifier."}, *user("Safe?")]
    for running, urgent in (("[loop]", check), ("[SUGGESTION MODE: x] [loop]", user("Next."))):
        before = gateway.metric("gateway_preemptions_total")
        with gateway.stream(running) as lines:
            next(lines)
            assert gateway.say(messages=urgent) == GREETING
        assert gateway.metric("gateway_preemptions_total") == before + 1
