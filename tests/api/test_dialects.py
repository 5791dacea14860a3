"""Anthropic's Messages, OpenAI's Responses, embeddings and reranking, through their SDKs."""

import base64
import os
import signal
import struct
import threading

import anthropic
import openai
import pytest

from tests.support.running import GREETING, events_of, text_of, user
from tests.support.samples import WEATHER_SCHEMA


def claude_of(gateway):
    return anthropic.Anthropic(base_url=gateway.url, api_key="unused", max_retries=0)


@pytest.fixture
def claude(gateway):
    with claude_of(gateway) as client:
        yield client


@pytest.fixture
def client(gateway):
    with gateway.openai() as client:
        yield client


def message(claude, streamed, **request):
    request = {"model": "tiny", "max_tokens": 200, **request}
    if not streamed:
        return claude.messages.create(**request)
    with claude.messages.stream(**request) as stream:
        return stream.get_final_message()


def response(client, streamed, **request):
    if not streamed:
        return client.responses.create(**{"model": "tiny", **request})
    with client.responses.stream(**{"model": "tiny", **request}) as stream:
        return list(stream)[-1].response


@pytest.mark.parametrize("streamed", [False, True])
def test_messages_think_within_the_budget_and_call_tools(claude, streamed):
    tools = [
        {"name": "get_weather", "input_schema": WEATHER_SCHEMA},
        {"type": "web_search_20250305", "name": "web_search"},
    ]
    history = user("[tool]")
    reply = message(claude, streamed, model="tiny:thinking", messages=history, tools=tools)
    thought, call = reply.content
    assert thought.thinking.endswith("step098")
    assert (call.name, call.input, reply.stop_reason) == (
        "get_weather",
        {"city": "Paris"},
        "tool_use",
    )
    result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny"}
    history += [
        {"role": "assistant", "content": [thought.to_dict(), call.to_dict()]},
        *user([result]),
    ]
    reply = message(
        claude,
        streamed,
        messages=history,
        tools=tools,
        thinking={"type": "disabled"},
        max_tokens=9000,
    )
    assert [block.text for block in reply.content] == ["The tool has answered."]
    assert (reply.stop_reason, reply.usage.output_tokens) == ("end_turn", 3)


def test_messages_get_the_sampling_that_the_engines_route_drops(gateway, claude):
    reply = message(claude, False, messages=user("hi"), max_tokens=2, extra_body={"seed": 7})
    params = gateway.http.get("/slots").json()[0]["params"]
    assert (params["presence_penalty"], params["min_p"], params["seed"]) == (1.5, 0, 7)
    assert reply.stop_reason == "max_tokens"


def test_messages_prefill_is_continued_and_tokens_are_counted(claude):
    request = {
        "model": "tiny",
        "system": "Be kind.",
        "messages": [*user("hi"), {"role": "assistant", "content": "Hello from"}],
    }
    reply = message(claude, False, **request)
    assert reply.content[0].text == " the tiny model."
    prompt_tokens = reply.usage.input_tokens + reply.usage.cache_read_input_tokens
    assert claude.messages.count_tokens(**request).input_tokens == prompt_tokens


def test_messages_errors_are_in_anthropics_shape(claude):
    with pytest.raises(anthropic.NotFoundError) as caught:
        message(claude, False, model="tiny:none", messages=user("hi"))
    assert (caught.value.body["type"], caught.value.body["error"]["type"]) == (
        "error",
        "not_found_error",
    )


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_take_codexs_history_and_call_tools(client, streamed):
    tools = [
        {"type": "function", "name": "get_weather", "parameters": WEATHER_SCHEMA},
        {"type": "web_search"},
    ]
    items = [
        {"role": "developer", "content": "one"},
        {"role": "developer", "content": "two"},
        *user("[tool]"),
    ]
    common = {"instructions": "rules", "tools": tools, "max_output_tokens": 100}
    reply = response(client, streamed, input=items, reasoning={"effort": "high"}, **common)
    thought, call = reply.output
    assert (thought.type, call.arguments, reply.status) == (
        "reasoning",
        '{"city":"Paris"}',
        "completed",
    )
    assert reply.usage.output_tokens_details.reasoning_tokens == 49
    items += [
        thought.to_dict(),
        call.to_dict(),
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"},
    ]
    reply = response(client, streamed, input=items, reasoning={"effort": "none"}, **common)
    assert (reply.output_text, len(reply.output)) == ("The tool has answered.", 1)


@pytest.mark.parametrize("streamed", [False, True])
def test_responses_enforce_schemas_admit_truncation_and_take_free_text_tools(client, streamed):
    form = {"type": "json_schema", "name": "place", "schema": WEATHER_SCHEMA}
    assert (
        response(client, streamed, input="hi", text={"format": form}).output_text
        == f'{{"city":"{GREETING}"}}'
    )
    assert response(client, streamed, input="hi", max_output_tokens=2).status == "incomplete"
    (call,) = response(
        client, streamed, input="[tool]", tools=[{"type": "custom", "name": "patch"}]
    ).output
    assert (call.type, call.name, call.input) == ("custom_tool_call", "patch", "Paris")


def test_responses_are_not_stored(client):
    with pytest.raises(openai.BadRequestError, match="whole conversation"):
        client.responses.create(model="tiny", input="hi", previous_response_id="resp_1")


@pytest.mark.filterwarnings("ignore:deprecated")  # The SDK, of the route that editors use.
@pytest.mark.parametrize("api", ["chat", "completions", "responses", "messages"])
def test_failure_mid_stream_is_raised_by_the_sdk(serve, api):
    gateway = serve()
    request = {"model": "tiny", "stream": True, "extra_body": {"seed": 1}}  # A seed cannot resume.
    with gateway.openai() as client, claude_of(gateway) as claude:
        stream = {
            "chat": lambda: client.chat.completions.create(messages=user("[loop]"), **request),
            "completions": lambda: client.completions.create(prompt="[loop]\n\n", **request),
            "responses": lambda: client.responses.create(input="[loop]", **request),
            "messages": lambda: claude.messages.create(
                messages=user("[loop]"), max_tokens=7000, **request
            ),
        }[api]()
        for _ in range(8):
            next(stream)
        os.kill(gateway.status()["pid"], signal.SIGKILL)
        with (
            stream,
            pytest.raises((openai.APIError, anthropic.APIError), match="The engine failed"),
        ):
            list(stream)


def test_long_wait_is_kept_alive_and_a_late_verdict_is_an_error_event(serve, background):
    gateway = serve({"context": 2048})
    pid = gateway.status()["pid"]
    os.kill(pid, signal.SIGSTOP)
    waiting = threading.Barrier(2, action=lambda: os.kill(pid, signal.SIGCONT))

    def read(text):
        with gateway.stream(text) as lines:
            assert next(lines) == ": keep-alive"
            waiting.wait(timeout=30)
            return [
                line for line in lines if line != ": keep-alive" and '"delta":{},"f' not in line
            ]

    fitting = background(read, "hi")
    ending = read("x" * 3000)
    assert text_of(events_of(fitting.result())) == GREETING
    assert (len(ending), ending[0]) == (2, "event: error")
    assert events_of(ending)[0]["error"]["code"] == "context_length_exceeded"


def test_embeddings_run_beside_the_chat_model_and_honour_base64(gateway, client):
    pid = gateway.status("tiny")["pid"]
    floats = client.embeddings.create(model="embedder", input=["a", "b c"], encoding_format="float")
    packed = gateway.http.post(
        "/embeddings", json={"input": ["a", "b c"], "encoding_format": "base64"}
    ).json()
    assert struct.unpack("<32f", base64.b64decode(packed["data"][1]["embedding"])) == pytest.approx(
        floats.data[1].embedding
    )
    short = client.embeddings.create(model="embedder", input="a", dimensions=8).data[0].embedding
    assert (len(short), sum(x * x for x in short)) == (8, pytest.approx(1))
    assert (packed["model"], gateway.status("tiny")["pid"]) == ("embedder", pid)


def test_embedding_input_that_is_too_long_is_a_400(gateway):
    response = gateway.http.post("/v1/embeddings", json={"input": "a " * 3000})
    assert (response.status_code, response.json()["error"]["param"]) == (400, "input")


def test_rerank_answers_with_both_keys(gateway):
    request = {
        "query": "q",
        "documents": ["a", {"text": "b b"}, "c d e"],
        "top_n": 2,
        "return_documents": True,
    }
    reply = gateway.http.post("/v1/rerank", json=request).json()
    assert reply["data"] == reply["results"]
    best, second = reply["data"]
    assert best["relevance_score"] >= second["relevance_score"]
    assert best["document"]["text"] == ["a", "b b", "c d e"][best["index"]]
