"""A compaction that quotes its conversation as text, judged by what the real engine reads."""

import pytest

from llama_gateway.conversations.quoted_history import QuotedHistory
from tests.support.chats import filler
from tests.support.running import GREETING, user
from tests.support.samples import tool

SUMMARISER = {"role": "system", "content": "You are a context summarization agent."}
LABELS = {"user": "User", "assistant": "Assistant", "tool": "Tool result"}
AN_INSTRUCTION = 500
# The engine makes a checkpoint so many tokens before the end of a prompt.
LAST_BATCH = 516


def quoting(history, after="Sum it up."):
    quoted = "\n\n".join(f"[{LABELS[m['role']]}]: {m['content']}" for m in history if m["content"])
    return f"Here it is:\n<conversation>\n{quoted}\n</conversation>\n\n{after}"


def compaction(history):
    return {"messages": [SUMMARISER, *user(quoting(history))]}


def talk(gateway):
    """Returns a history of over 5,000 tokens, which the engine has read turn by turn."""
    history, system = [], {"role": "system", "content": filler("rules", 300)}
    for text in ("Begin.", filler("file", 5000), "The third turn.", "The last turn."):
        history += user(text)
        reply = gateway.chat(messages=[system, *history], tools=[tool("other")])
        history.append(reply["choices"][0]["message"])
    return history


def prompt_for(gateway, request):
    return gateway.chat(path="/apply-template", **request)["prompt"]


@pytest.mark.parametrize("left_out", [0, 2])
def test_compaction_reads_only_its_instruction_and_sees_only_what_it_quotes(serve, left_out):
    gateway = serve({"context": 32768})
    history = talk(gateway)
    request = compaction(history[: len(history) - left_out])
    prompt = prompt_for(gateway, request)
    assert prompt.count(GREETING) == 4 - left_out // 2 and prompt.count("The third turn.") == 1
    assert ("The last turn." in prompt) == (not left_out)
    assert SUMMARISER["content"] in prompt and "Sum it up." in prompt
    reply = gateway.chat(**request)
    assert reply["timings"]["prompt_n"] < AN_INSTRUCTION
    assert reply["choices"][0]["message"]["content"] == GREETING


@pytest.mark.parametrize("case", ["off", "another key", "not cached", "edited", "no room"])
def test_compaction_is_sent_as_given(serve, case):
    keys = {"context": 8192 if case == "no room" else 32768, "steady_prompt": case != "off"}
    gateway = serve(keys | {"warm_cache": case != "not cached"}, api_keys=["unused", "other"])
    history = talk(gateway)
    if case == "another key":
        gateway.http.headers["Authorization"] = "Bearer other"
    elif case == "not cached":
        gateway.http.post("/admin/models/tiny/unload")
    elif case == "edited":
        history[2] = user(filler("another file", 5000))[0]
    assert quoting(history) in prompt_for(gateway, compaction(history))


@pytest.mark.parametrize("keeps_thoughts", [True, False])
def test_compaction_within_a_long_row_of_calls_never_reads_more_than_as_given(
    serve, keeps_thoughts
):
    """Without `preserve_thinking`, a new question makes the template render the whole row anew."""
    kwargs = {"preserve_thinking": keeps_thoughts}
    gateway = serve({"context": 65536, "chat_template_kwargs": kwargs})
    history, quoted = user("Look."), user("Look.")
    for number in range(40):
        call = {"function": {"name": "other", "arguments": f'{{"n":{number}}}'}}
        thought = {"reasoning_content": f"Thought {number}.", "tool_calls": [call]}
        history += [said("") | thought, result(text := filler(f"file {number}", 400))]
        quoted.append(result(f"{text[:200]}\n[truncated]"))
        gateway.chat(messages=history, tools=[tool("other")], max_tokens=2)
    request = compaction(quoted[:-5])
    as_given = gateway.http.post("/tokenize", json={"content": quoting(quoted[:-5])}).json()[
        "tokens"
    ]
    read = gateway.chat(**request)["timings"]["prompt_n"]
    assert read < (AN_INSTRUCTION + LAST_BATCH if keeps_thoughts else len(as_given) + 100)


def said(text):
    return {"role": "assistant", "content": text}


def result(text):
    return {"role": "tool", "content": text}


CALLS = [*user("Look."), said(""), result("one\ntwo"), result("three"), said("Seen.")]


@pytest.mark.parametrize("mark", ["\n[truncated]", "\n\n[... 4 more characters truncated]"])
def test_shortened_results_and_other_labels_are_recognised(mark):
    text = quoting(CALLS).replace("one\ntwo", f"one{mark}\n[Assistant tool call]: read({{}})")
    *messages, last = QuotedHistory(text).unquoted(CALLS)
    assert messages == CALLS and "[" not in last["content"]


def test_history_is_never_cut_between_two_results():
    *messages, last = QuotedHistory(quoting(CALLS).replace("three", "four")).unquoted(CALLS)
    assert messages == CALLS[:1] and "[Tool result]: one\ntwo" in last["content"]


@pytest.mark.parametrize("tag", ["prior-summary", "previous-summary"])
def test_earlier_summary_may_lead_the_history_only_if_the_request_gives_it(tag):
    history = [*user("What was done?"), said("We began."), *CALLS]
    with_summary = quoting(CALLS, f"<{tag}>\nWe began.\n</{tag}>")
    assert QuotedHistory(with_summary).unquoted(history)[:-1] == history
    assert QuotedHistory(with_summary.replace("began", "ended")).unquoted(history) is None
    assert QuotedHistory(quoting(CALLS)).unquoted(history) is None
