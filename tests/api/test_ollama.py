"""Ollama's API, on its own address, through its Python client."""

import json

import httpx
import ollama
import pytest

from tests.support import resources
from tests.support.running import GREETING, Gateway, config_of, user
from tests.support.samples import SAW_IMAGE, image, tool

KEY = {"Authorization": "Bearer sesame"}


@pytest.fixture(scope="module")
def gateway(tmp_path_factory):
    models = {
        "tiny": {"model": resources.model("plain"), "mmproj": resources.model("mmproj")},
        "embedder": {"model": resources.model("encoder"), "kind": "embedding"},
    }
    config = config_of(models=models, api_keys=["sesame"], ollama_listen="127.0.0.1:0")
    with Gateway(tmp_path_factory.mktemp("ollama"), config, key="sesame") as running:
        yield running.ready()
    assert "Traceback" not in running.log, running.log


@pytest.fixture
def http(gateway):
    with httpx.Client(base_url=gateway.ollama_url, headers=KEY, trust_env=False) as client:
        yield client


@pytest.fixture
def client(gateway):
    with ollama.Client(gateway.ollama_url, headers=KEY, trust_env=False) as client:
        yield client


def test_models_are_described(client, http, gateway):
    assert http.head("/").is_success and http.get("/api/version").json()["version"]
    listed = {model.model: model for model in client.list().models}
    assert {"tiny", "tiny:thinking", "embedder"} < listed.keys()
    assert listed["tiny"].size > 0 and "clip" in listed["tiny"].details.families
    shown = client.show("tiny:latest")
    assert {"completion", "tools", "thinking", "vision"} <= set(shown.capabilities)
    context = shown.modelinfo[f"{shown.modelinfo['general.architecture']}.context_length"]
    assert context == gateway.status()["context"]
    assert http.get("/v1/models").is_success
    assert gateway.http.get("/api/tags").status_code == http.get("/admin/status").status_code == 404


def test_chat_streams_json_lines_by_default_and_never_reloads(http, gateway):
    pid = gateway.status()["pid"]
    body = {"model": "tiny:latest", "messages": user("hi"), "options": {"num_ctx": 999}}
    response = http.post("/api/chat", json=body)
    assert response.headers["content-type"] == "application/x-ndjson"
    *_, last = lines = list(map(json.loads, response.text.splitlines()))
    assert all({"model", "created_at", "message", "done"} <= line.keys() for line in lines)
    assert "".join(line["message"]["content"] for line in lines) == GREETING
    assert (last["done_reason"], last["model"]) == ("stop", "tiny:latest")
    assert last["eval_count"] > 0 < last["prompt_eval_count"]
    assert gateway.status()["pid"] == pid


@pytest.mark.parametrize("stream", [False, True])
def test_tool_round_trip(client, stream):
    messages = user("[tool]")
    replies = client.chat("tiny", messages, tools=[tool()], stream=stream)
    (turn,) = [r.message for r in (replies if stream else [replies]) if r.message.tool_calls]
    (call,) = turn.tool_calls
    assert (call.function.name, call.function.arguments) == ("get_weather", {"city": "Paris"})
    messages += [turn, {"role": "tool", "content": "Sunny"}]
    assert "has answered" in client.chat("tiny", messages, tools=[tool()]).message.content


def test_think_format_images_options_and_raw(client):
    thought = client.chat("tiny", user("hi"), think=True).message
    assert thought.thinking and thought.content == GREETING
    schema = {"type": "object", "properties": {"a": {"const": 1}}, "required": ["a"]}
    schema["additionalProperties"] = False
    assert json.loads(client.generate("tiny", "hi", format=schema).response) == {"a": 1}
    picture = next(part for part in image(64) if "image_url" in part)["image_url"]["url"].partition(
        ","
    )[2]
    assert client.generate("tiny", "hi", images=[picture]).response == SAW_IMAGE
    for raw in (False, True):
        cut = client.generate("tiny", "[loop]", raw=raw, options={"num_predict": 3})
        assert (cut.done_reason, cut.eval_count) == ("length", 3) and cut.response


def test_embeddings_and_keep_alive(client, gateway):
    first, _ = client.embed("embedder", ["one", "two"]).embeddings
    assert client.embeddings("embedder", "one", keep_alive="1h").embedding == pytest.approx(
        first, abs=1e-3
    )
    expiry = {model.model: model.expires_at for model in client.ps().models}
    assert expiry["embedder"] < expiry["tiny"]
    assert client.generate("embedder", keep_alive=0).done_reason == "unload"
    gateway.await_status("embedder", state="stopped")
    assert client.chat("embedder").done_reason == "load"
    client.embed("embedder", "one", keep_alive="10ms")
    gateway.await_status("embedder", state="stopped")


def test_refusals_are_in_its_shape(client, http):
    with pytest.raises(ollama.ResponseError, match="llama-gateway models add"):
        client.pull("qwen")
    with pytest.raises(ollama.ResponseError, match="`keep_alive` must be"):
        client.chat("tiny", user("hi"), keep_alive="soon")
    refused = http.post("/api/chat", json={}, headers={"Authorization": ""})
    assert (refused.status_code, type(refused.json()["error"])) == (401, str)
    assert http.get("/api/tags", headers={"Origin": "http://other.example"}).status_code == 403
