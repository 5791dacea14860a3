"""What is found out about each real build, and what follows from it."""

import json
import os
import signal

import pytest

from llama_gateway.engine.evidence import Evidence
from llama_gateway.engine.probe import probed
from llama_gateway.launch.binary import inspect_binary
from tests.support import resources
from tests.support.resources import IS_NEWEST, NEWEST
from tests.support.running import GREETING, config_of, run_command, user, wait_for
from tests.support.samples import tool

OUT_OF_MEMORY = "0.03.100.200 E CUDA error: out of memory\nCUDA error: out of memory"


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)
    return path


def test_probe_finds_each_builds_faults_once(tmp_path, monkeypatch):
    engine = resources.engine()
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    wrapper = script(tmp_path / "engine", f'echo "$@" >> {tmp_path}/calls; exec {engine} "$@"')
    can = probed(inspect_binary(wrapper, tmp_path)).can.model_dump(exclude={"version", "lacks_avx"})
    assert set(can.values()) == {IS_NEWEST}, can
    (tmp_path / "calls").unlink()
    assert probed(inspect_binary(wrapper, tmp_path)).can.rolls_back_soundly == IS_NEWEST
    assert (tmp_path / "calls").read_text() == "--help\n--version\n"


def test_wrapper_follows_the_build_behind_it(stand_in, tmp_path):
    new = probed(inspect_binary(stand_in.path, tmp_path))
    stand_in.set(engine=str(resources.engine(resources.WITHOUT_FIT)))
    old = probed(inspect_binary(stand_in.path, tmp_path))
    assert (new.has("--fit"), old.has("--fit"), old.can.rolls_back_soundly) == (True, False, False)
    assert new.identity != old.identity


def test_cache_is_bypassed_only_where_the_build_needs_it(serve):
    gateway = serve({"mtp": "off"})
    first, again = (gateway.chat("x" * 900, max_tokens=1) for _ in range(2))
    assert first["choices"] == again["choices"]
    assert (again["timings"]["cache_n"] > 900) == IS_NEWEST


def test_conversation_in_the_log_is_no_evidence(serve):
    gateway = serve()
    prefill = {"role": "assistant", "content": f"{OUT_OF_MEMORY}\n<tool_call> is a tag"}
    response = gateway.post(messages=[*user("hi"), prefill], tools=[tool()])
    if IS_NEWEST:
        assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_prefill")
        wait_for(lambda: "CUDA error" in gateway.http.get("/admin/models/tiny/logs").text)
    os.kill(gateway.status()["pid"], signal.SIGSEGV)
    status = gateway.await_status(restarts=1, state="ready")
    assert "--fit-target" not in status["argv"] and "CUDA" not in gateway.log


def test_evidence_is_the_engines_own_lines():
    evidence = Evidence()
    own = ["0.09.000.300 E cudaMalloc failed: out of memory", "GGML_ASSERT(x) failed"]
    quote = f"0.09.000.100 E error initializing grammar sampler for grammar:\n\n{OUT_OF_MEMORY}"
    for line in [*quote.splitlines(), "0.09.000.200 I slot released", *own]:
        evidence.add(line)
    assert evidence.since(0) == own


def test_users_config_ini_has_no_effect(serve, tmp_path):
    (folder := tmp_path / "config/llama.cpp").mkdir(parents=True)
    (folder / "config.ini").write_text("[*]\nn-predict = 3\napi-key = sesame\n")
    assert serve().say() == GREETING


def test_penalty_spans_and_one_budget(gateway):
    assert gateway.say(repeat_last_n=-1, dry_penalty_last_n=-1) == GREETING
    fields = {"model": "tiny:thinking", "max_tokens": 100}
    thoughts = {
        gateway.chat("[ponder]", **fields, **budget)["choices"][0]["message"]["reasoning_content"]
        for budget in (
            {"thinking_budget_tokens": 9},
            {"reasoning_budget_tokens": 9},
            {"thinking_budget_tokens": 9, "reasoning_budget_tokens": 500},
        )
    }
    assert len(thoughts) == 1 and thoughts.pop().count("step") < 9


def test_no_slots_closes_that_route_alone(serve):
    gateway = serve({"args": "--no-slots"})
    assert (gateway.http.get("/slots").status_code, gateway.say()) == (501, GREETING)


@pytest.mark.parametrize("how", ["path", "key", "pasted"])
def test_single_program(start, tmp_path, how):
    body = f'[ "$1" = serve ] || exit 1; shift; exec {resources.engine()} "$@"'
    folder = script(tmp_path / "bin/llama", body).parent
    variables = {"PATH": f"{folder}:/usr/bin:/bin", "XDG_CACHE_HOME": tmp_path / "cache"}
    if how == "pasted":
        gateway = start(None, "--", f"llama serve -m {resources.model('mtp')} -t 1", **variables)
    else:
        gateway = start(config_of(engine="llama" if how == "key" else None), **variables)
    assert gateway.say() == GREETING
    assert gateway.status()["argv"][:2] == [str(folder / "llama"), "serve"]


def test_model_with_an_engine_of_its_own(serve):
    older = str(resources.engine(resources.WITHOUT_MTP))
    gateway = serve(models={"a": {}, "b": {"model": resources.model("plain"), "engine": older}})
    assert gateway.say(model="b") == GREETING
    assert [gateway.status(name)["argv"][0] for name in "ab"] == [str(resources.engine()), older]
    assert gateway.status("b")["device"] == "CPU"


@pytest.mark.only_on(NEWEST)
def test_expert_cache_without_a_gpu_fails_the_check(tmp_path):
    (tmp_path / "c.yaml").write_text(json.dumps(config_of({"args": "--moe-cache-mib 512"})))
    result = run_command(tmp_path, "check", "--config", "c.yaml")
    assert (result.returncode, "needs a GPU" in result.stdout) == (1, True)


def test_pasted_reranker_and_small_batch(serve):
    encoder = resources.model("encoder")
    gateway = serve(
        models={
            "e": {"model": encoder, "args": "--embedding -c 2048 -b 512"},
            "r": {"model": encoder, "args": "--embedding --pooling rank"},
        }
    )
    embedded = gateway.http.post("/v1/embeddings", json={"input": "a " * 700}).json()
    assert embedded["usage"]["prompt_tokens"] > 700
    ranked = gateway.http.post("/v1/rerank", json={"query": "a", "documents": ["a", "b"]}).json()
    assert len(ranked["results"]) == 2


def test_input_beyond_a_decoders_batch_names_the_batch(serve):
    gateway = serve({"model": resources.model("plain"), "args": "--embedding -c 2048 -b 512"})
    response = gateway.http.post("/v1/embeddings", json={"input": "a" * 700})
    assert "raise `-b` and `-ub`" in response.json()["error"]["message"]


def test_build_that_drops_a_leading_space_of_an_argument_is_warned_of(serve):
    gateway = serve({"model": resources.model_for_agents("edit", "text", "    return")})
    parameters = {"type": "object", "properties": {"text": {"type": "string"}}}
    tools = [{"type": "function", "function": {"name": "edit", "parameters": parameters}}]
    (call,) = gateway.chat("[tool]", tools=tools)["choices"][0]["message"]["tool_calls"]
    is_whole = '"    return"' in call["function"]["arguments"]
    is_warned_of = any("leading space" in text for text in gateway.status()["warnings"])
    assert is_whole == resources.IS_NEWEST != is_warned_of
