"""What the clients of Ollama, TEI, Cohere and OpenAI send, and expect to read."""

import json

import ollama
import pytest
from openai.types.responses import ResponseErrorEvent

from llama_gateway.dialects import ollama_context
from llama_gateway.dialects.responses import RESPONSES
from llama_gateway.errors import EngineFault
from tests.support import resources
from tests.support.running import GREETING, Gateway, config_of, user
from tests.support.samples import tool

LONG = "word " * 3000


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    models = {"tiny": {"model": resources.model("plain")}} | {
        name: {"model": resources.model("encoder"), "kind": kind}
        for name, kind in (("embedder", "embedding"), ("ranker", "rerank"))
    }
    top = {"ollama_listen": "127.0.0.1:0", "allowed_origins": ["chrome-extension://*"]}
    with Gateway(tmp_path_factory.mktemp("lenient"), config_of(models=models, **top)) as running:
        yield running.ready()


@pytest.fixture
def client(gateway):
    with (client := ollama.Client(gateway.ollama_url, trust_env=False))._client:
        yield client


@pytest.mark.parametrize(
    ("path", "body", "permission"),
    [
        ("/v1/embeddings", {"input": ["short", LONG]}, {"truncate_prompt_tokens": -1}),
        ("/embed", {"inputs": ["short", LONG]}, {"truncate": True}),
        ("/rerank", {"query": "q", "texts": ["short", LONG]}, {"truncate": True}),
        ("/v2/rerank", {"query": "q", "documents": ["short", LONG]}, {"max_tokens_per_doc": 50}),
    ],
)
def test_input_is_cut_only_where_the_client_asks(gateway, path, body, permission):
    assert gateway.http.post(path, json=body).status_code == 400
    cut = gateway.http.post(path, json=body | permission)
    assert cut.status_code == 200 and "input-truncated" in cut.headers["x-gateway-adjustments"]


def test_cut_input_keeps_its_beginning(client):
    reply = client.embed("embedder", ["short", LONG + "one", LONG + "another"], truncate=True)
    short, first, second = reply.embeddings
    assert first == second != short and reply.total_duration > reply.load_duration >= 0


def test_rerank_of_texts_is_a_list(gateway):
    body = {"query": "q", "texts": ["a", "b"], "return_text": True}
    results = gateway.http.post("/rerank", json=body).json()
    assert sorted((r["index"], r["text"]) for r in results) == [(0, "a"), (1, "b")]
    assert results[0]["score"] >= results[1]["score"]


def test_served_model_is_pulled_and_found_under_ollamas_spelling(client, gateway):
    assert client.pull("TINY:latest").status == "success"
    assert [line.status for line in client.pull("library/tiny", stream=True)] == ["success"]
    tags = gateway.http.get(f"{gateway.ollama_url}/api/tags").json()["models"]
    assert "tools" in next(tag for tag in tags if tag["model"] == "tiny:latest")["capabilities"]


def test_generate_goes_on_from_its_context(client):
    first = client.generate("tiny", "[loop]", options={"num_predict": 2})
    again = client.generate("tiny", "More.", context=first.context, options={"num_predict": 2})
    assert again.response == "tick tock " != client.generate("tiny", "More.").response
    assert client.generate("tiny", "hi", context=[1, 2, 3]).response == GREETING


def test_version_1_of_a_context_is_read():
    stored = [7995393, 5987106, 7697253, 7479852, 2254953, 2252125]
    assert ollama_context.decode(stored) == user("hi")


def test_ollama_takes_any_case_and_gives_logprobs(client, gateway):
    body = {"Model": "tiny", "Messages": [{"Role": "USER", "Content": "hi"}], "Stream": False}
    assert GREETING in gateway.http.post(f"{gateway.ollama_url}/api/chat", json=body).text
    asked = {"logprobs": True, "top_logprobs": 2}
    whole = client.chat("tiny", user("hi"), **asked).logprobs
    lines = client.chat("tiny", user("hi"), stream=True, **asked)
    assert "".join(token.token for token in whole) == GREETING and len(whole[0].top_logprobs) == 2
    assert [t.token for line in lines for t in line.logprobs or ()] == [t.token for t in whole]


def test_refusal_gives_the_line_that_allows_it(gateway):
    def answer(**headers):
        return gateway.http.get("/v1/models", headers=headers)

    assert answer(origin="chrome-extension://abc").status_code == 200
    for headers, line in (
        ({"origin": "app://obsidian.md"}, 'allowed_origins: ["app://obsidian.md"]'),
        ({"host": "host.docker.internal:11434"}, 'allowed_hosts: ["host.docker.internal"]'),
    ):
        assert line in answer(**headers).json()["error"]["message"]


def test_no_top_logprobs_is_served(gateway):
    assert gateway.say(top_logprobs=0) == GREETING
    assert gateway.openai().responses.create(input="hi", top_logprobs=0).output_text == GREETING


def test_error_event_of_responses_is_valid():
    writer = RESPONSES.writer({}, "m")
    writer.idle()
    event = RESPONSES.error_event(EngineFault("No."), writer.error_fields())
    assert ResponseErrorEvent(**json.loads(event.partition(b"data: ")[2])).sequence_number == 2


def test_reference_by_name_gives_the_tools_definition(gateway):
    reference = [{"type": "tool_reference", "name": "late"}]
    tools = [tool("early"), tool("late") | {"defer_loading": True}]
    prompt = gateway.post(reference, path="/apply-template", tools=tools).json()["prompt"]
    assert '"name":"late"' in prompt.rpartition("can now be called")[2]
