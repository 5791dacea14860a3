"""The main job: the official client, the gateway and the real engine."""

import re
import shutil
import subprocess

import openai
import pytest

from tests.support import resources
from tests.support.running import (
    CHAT,
    GREETING,
    BareEngine,
    Gateway,
    config_of,
    events_of,
    text_of,
    user,
)
from tests.support.samples import NO_THINKING, tool


@pytest.fixture
def client(gateway):
    with gateway.openai() as client:
        yield client


def test_drafts_are_accepted(client):
    reply = client.chat.completions.create(model="tiny:thinking", messages=user("hi"))
    assert reply.choices[0].message.content == GREETING
    assert reply.choices[0].message.reasoning_content.startswith("Thinking: step001")
    assert reply.model == "tiny:thinking"
    assert reply.timings["draft_n_accepted"] > 100


def test_stream_has_only_what_was_asked_for(client):
    chunks = list(client.chat.completions.create(model="fast", messages=user("hi"), stream=True))
    assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == GREETING
    assert {chunk.model for chunk in chunks} == {"fast"}
    assert [set(chunk.model_extra) for chunk in chunks] == [set()] * 6 + [{"timings"}]
    assert not any(chunk.usage for chunk in chunks)


def test_stream_gives_usage_and_progress_on_request(gateway):
    with gateway.stream(stream_options={"include_usage": True}, return_progress=True) as lines:
        events = events_of(lines)
    assert "prompt_progress" in events[0]
    assert (events[-1]["choices"], events[-1]["usage"]["completion_tokens"]) == ([], 6)


def test_tokens_are_relayed_as_they_come(gateway):
    with gateway.stream("[loop]") as lines:
        assert text_of(events_of(next(lines) for _ in range(3))) == "tick tock "
        assert gateway.status()["running"] == 1


@pytest.mark.parametrize(
    ("fields", "thinks"),
    [
        ({"max_tokens": 100, **NO_THINKING}, False),
        ({"max_tokens": 8000}, True),
        ({"max_tokens": 20}, False),
        ({}, False),
        ({"max_tokens": 9000, "reasoning_effort": "none"}, False),
        ({"max_tokens": 9000, "think": False}, False),
        ({"chat_template_kwargs": {"enable_thinking": "true"}}, True),
    ],
)
def test_thinking_with_no_model_named(gateway, fields, thinks):
    response = gateway.post(**fields)
    message = response.json()["choices"][0]["message"]
    assert (message["content"], "reasoning_content" in message) == (GREETING, thinks)
    assert response.headers["x-gateway-mode"] == ("thinking" if thinks else "instruct")


@pytest.mark.parametrize("limit", [16, 64, 200])
def test_thinking_never_starves_the_answer(gateway, limit):
    reply = gateway.chat("[ponder]", model="tiny:thinking", max_tokens=limit)
    assert reply["choices"][0]["message"]["content"] == GREETING
    assert reply["choices"][0]["finish_reason"] == "stop"
    assert limit / 2 <= reply["usage"]["completion_tokens"] <= limit


@pytest.mark.parametrize("limit", [None, 65536])
def test_thinking_leaves_room_in_a_nearly_full_context(serve, limit):
    gateway = serve({"context": 2048})
    assert gateway.say("x" * 1700 + "[ponder]", model="tiny:thinking", max_tokens=limit) == GREETING


def test_sampling_reaches_the_engine_and_modes_share_one_process(gateway):
    pid = gateway.status()["pid"]
    for name, temperature, penalty in [
        ("tiny:review", 0.4, 1.5),
        ("tiny:coding", 0.6, 0),
        ("fast", 0.7, 1.5),
    ]:
        gateway.chat(model=name, max_tokens=8)
        params = gateway.http.get("/slots").json()[0]["params"]
        sent = (params["temperature"], params["presence_penalty"], params["min_p"], params["top_k"])
        assert sent == pytest.approx((temperature, penalty, 0, 20))
    assert gateway.status()["pid"] == pid


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    """The gateway and the bare engine, launched alike."""
    folder = tmp_path_factory.mktemp("pair")
    flags = ("-np", 2, "-c", 8192, "-t", 1, "--spec-type", "draft-mtp", "--spec-draft-n-max", 2)
    with (
        Gateway(folder, config_of({"slots": 2, "context": 4096})) as gateway,
        BareEngine(folder, "-m", resources.model("mtp"), *flags) as bare,
    ):
        yield gateway.ready(), bare


def comparable(value, key=""):
    """With the values that differ between any two runs reduced to their type."""
    if isinstance(value, dict):
        return {k: comparable(v, k) for k, v in value.items() if k != "generation_settings"}
    if isinstance(value, list):
        return [comparable(item) for item in value]
    varies = re.search(r"^(id|created|model|id_slot)$|_ms$|_second$", key)
    return type(value) if varies else value


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (CHAT, {"chat_template_kwargs": {"enable_thinking": True}}),
        (CHAT, {"messages": user("[tool]"), "tools": [tool()], **NO_THINKING}),
        (CHAT, {"tools": [tool()], "tool_choice": "required", **NO_THINKING}),
        (
            CHAT,
            {
                "logprobs": True,
                "top_logprobs": 2,
                "chat_template_kwargs": {"enable_thinking": True},
            },
        ),
        (CHAT, {"n": 2, **NO_THINKING}),
        (CHAT, {"max_tokens": 3, **NO_THINKING}),
        (CHAT, {"stop": [" tiny"], **NO_THINKING}),
        (CHAT, {"messages": [*user("hi"), {"role": "assistant", "content": "Hello from"}]}),
        ("/v1/completions", {"prompt": "a"}),
        ("/v1/completions", {"prompt": ["a", "b"]}),
        ("/v1/completions", {"prompt": "a", "logprobs": 1}),
        ("/completion", {"prompt": "a", "return_tokens": True}),
        ("/infill", {"input_prefix": "a", "input_suffix": "b"}),
    ],
)
def test_assembled_reply_equals_the_engines_own(pair, path, fields):
    ours, theirs = (s.chat(path=path, temperature=0, cache_prompt=False, **fields) for s in pair)
    if len(ours.get("choices", ())) > 1:  # b9222 counts only the first.
        counts = [reply.pop("usage")["completion_tokens"] for reply in (ours, theirs)]
        assert counts[0] == counts[1] * (1 if resources.IS_NEWEST else 2)
        del ours["timings"], theirs["timings"]
    for choice in theirs["choices"] if path == CHAT else ():  # OpenAI's schema requires these.
        choice["logprobs"] = choice.get("logprobs") and {"refusal": None} | choice["logprobs"]
        choice["message"]["refusal"] = None
    assert comparable(ours) == comparable(theirs)


@pytest.mark.parametrize("more", [{}, {"stream": True}, {"logprobs": True}], ids=str)
@pytest.mark.parametrize(
    ("path", "fields", "prompt_tokens", "results"),
    [
        (CHAT, {"n": 2, "stream_options": {"include_usage": True}}, 25, 2),
        ("/v1/completions", {"prompt": ["a", "bcd", [7, 8]]}, 6, 3),
        ("/v1/completions", {"prompt": ["a", "bcd"], "n": 2}, 4, 4),
    ],
)
def test_usage_counts_every_result(pair, path, fields, more, prompt_tokens, results):
    gateway = pair[0]
    before = gateway.metric("gateway_tokens_total", kind="generated")
    response = gateway.post(path=path, max_tokens=3, **fields, **more)
    replies = events_of(response.iter_lines()) if "stream" in more else [response.json()]
    (usage,) = [reply["usage"] for reply in replies if "usage" in reply]
    assert (usage["prompt_tokens"], usage["completion_tokens"]) == (prompt_tokens, 3 * results)
    assert gateway.metric("gateway_tokens_total", kind="generated") == before + 3 * results


def test_replies_are_dated(gateway):
    assert "GMT" in gateway.post().headers["date"]


@pytest.mark.skipif(not shutil.which("curl"), reason="needs curl")
def test_printed_curl_line_works(gateway):
    line = re.search(r"curl .*", gateway.log)[0]
    assert "content-type" not in line.lower()
    assert GREETING in subprocess.run(line, shell=True, capture_output=True, text=True).stdout


def test_every_name_is_listed_with_its_context(client):
    lengths = {model.id: model.context_length for model in client.models.list()}
    names = ["tiny", "fast", "tiny:instruct", "tiny:thinking", "tiny:coding", "tiny:review"]
    assert {name: lengths[name] for name in names} == dict.fromkeys(names, 16384)
    assert client.models.retrieve("tiny:coding").id == "tiny:coding"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")


def test_unknown_model_gets_the_default_but_unknown_mode_is_404(gateway):
    response = gateway.post(model="llama3:8b")
    assert response.json()["model"] == "llama3:8b"
    assert response.headers["x-gateway-adjustments"] == "default-model"
    assert gateway.post(model="tiny:poetry").status_code == 404


def test_explain_tells_what_would_be_sent_and_why(gateway):
    told = gateway.chat(
        path="/admin/explain", model="tiny:review", max_tokens=200, top_p=0.5, novel=1
    )
    assert told["request"]["thinking_budget_tokens"] == 100
    assert told["request"]["novel"] == 1
    assert (told["sources"]["top_p"], told["sources"]["temperature"]) == ("request", "mode review")
    assert list(told["adjustments"]) == ["thinking-budget"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"messages": None}, "messages"),
        ({"messages": "hi"}, "messages"),
        ({"messages": [{"role": "robot", "content": "x"}]}, "messages[0].role"),
        ({"messages": [{"role": "user", "content": 5}]}, "messages[0].content"),
        ({"messages": [{"role": "user"}]}, "messages[0].content"),
        ({"temperature": "hot"}, "temperature"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"stream": "yes"}, "stream"),
        ({"n": 2}, "n"),
        ({"model": 5}, "model"),
        ({"model": "embedder"}, "model"),
        ({"tools": [{"type": "function"}]}, "tools[0].function.name"),
        ({"tool_choice": {"type": "function", "function": {"name": "absent"}}}, "tool_choice"),
        ({"chat_template_kwargs": []}, "chat_template_kwargs"),
        ({"response_format": {"type": "yaml"}}, "response_format"),
        ({"response_format": {"type": "json_object", "schema": {"type": "x"}}}, "response_format"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_wrong_request_is_a_400_that_names_the_field(gateway, fields, param, stream):
    response = gateway.post(**{"stream": stream} | fields)
    assert response.status_code == 400, response.text
    error = response.json()["error"]
    assert (error["param"], error["type"]) == (param, "invalid_request_error")


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff\xfe\x00", b'{"a": NaN}'])
def test_body_that_is_not_a_json_object(gateway, body):
    response = gateway.http.post(CHAT, content=body)
    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_json")


def test_text_cut_inside_an_emoji_is_served(gateway):
    response = gateway.http.post(
        CHAT, content=rb'{"messages":[{"role":"user","content":"a\ud83d"}]}'
    )
    assert response.json()["choices"][0]["message"]["content"] == GREETING
    assert response.headers["x-gateway-adjustments"] == "text-encoding"


@pytest.mark.parametrize(
    "path",
    [
        "/api/tags",
        "/api/v1/models",
        "/version",
        "/v1/props",
        "/docs",
        "/openapi.json",
        "/v1/models/",
    ],
)
def test_probed_paths_are_404(gateway, path):
    response = gateway.http.get(path)
    assert response.status_code == 404
    assert response.json()["error"]["message"]


def test_request_id_is_echoed_or_made(gateway):
    assert gateway.post(headers={"X-Request-Id": "mine"}).headers["x-request-id"] == "mine"
    assert gateway.http.get("/health").headers["x-request-id"]


def test_engines_own_routes(gateway):
    tokens = gateway.http.post("/tokenize", json={"content": "Hello from"}).json()["tokens"]
    assert (
        gateway.http.post("/detokenize", json={"tokens": tokens}).json()["content"] == "Hello from"
    )
    assert gateway.chat(path="/apply-template", model="fast")["prompt"].endswith("</think>\n\n")
    assert gateway.http.get("/props").json()["default_generation_settings"]["n_ctx"] == 16384
