"""Out of memory through a wrapper around the real engine, and MTP with vision on the real one."""

import json
import re
from pathlib import Path

import pytest

from tests.support import resources
from tests.support.running import GREETING, config_of, run_command, wait_for
from tests.support.samples import SAW_IMAGE, image

ANY = 10**9


def values(stand_in, *flags):
    return [
        tuple(int(words[words.index(f) + 1]) if f in words else None for f in flags)
        for words in stand_in.launches()
    ]


@pytest.mark.parametrize(
    "fault", [{"when": "load"}, {"when": "prompt"}, {"when": "prompt", "stays_up": True}]
)
def test_margin_is_raised_before_ready(serve, stand_in, fault):
    stand_in.set(needs={"--fit-target": [2500, ANY]}, **fault)
    gateway = serve({"fit_target": 1536}, engine=str(stand_in))
    assert values(stand_in, "--fit-target") == [(1536,), (2048,), (2560,)]
    assert "The fit target is raised to 2560 MiB" in gateway.log
    assert gateway.say() == GREETING


def test_what_worked_is_remembered_until_forgotten_or_the_build_changes(serve, stand_in, tmp_path):
    stand_in.set(needs={"--fit-target": [1500, ANY]})
    serve(engine=str(stand_in)).stop()
    gateway = serve(engine=str(stand_in))
    assert values(stand_in, "--fit-target") == [(None,), (1536,), (1536,)]

    def notes():
        result = run_command(
            tmp_path, "check", "--json", "--config", gateway.file, LLAMA_GATEWAY_ENGINE=stand_in
        )
        return "\n".join(json.loads(result.stdout)["models"]["tiny"]["notes"])

    assert "Remembered: The GPU ran out of memory" in notes()
    file = Path(re.search(r"delete (.*)", notes())[1])
    stored = file.read_bytes()
    file.unlink()
    assert "Remembered" not in notes()
    file.write_bytes(stored)
    stand_in.path.write_text(stand_in.path.read_text() + "# a new build\n")
    assert "Remembered" not in notes()


def test_context_shrinks_last_and_is_told(serve, stand_in):
    stand_in.set(needs={"--ctx-size": [0, 16384]})
    gateway = serve(engine=str(stand_in))
    assert values(stand_in, "--fit-target", "--ubatch-size", "--ctx-size") == [
        *[(margin, None, 32768) for margin in (None, 1536, 2048, 3072, 5120)],
        (5120, 256, 32768),
        (5120, 128, 32768),
        (5120, 128, 16384),
    ]
    assert {model["context_length"] for model in gateway.http.get("/v1/models").json()["data"]} == {
        16384
    }


def test_manual_placement_moves_more_experts(serve, stand_in):
    stand_in.set(needs={"--n-cpu-moe": [2, ANY]})
    serve({"args": "-ngl 99 --n-cpu-moe 1"}, engine=str(stand_in))
    assert values(stand_in, "--n-cpu-moe", "--fit-target") == [(1, None), (3, None)]


def test_steps_are_bounded(start, stand_in):
    stand_in.set(needs={"--ctx-size": [0, 1]})
    gateway = start(config_of({"context": 8192}, engine=str(stand_in)))
    assert "take a smaller quant" in gateway.post().json()["error"]["message"]
    assert len(stand_in.launches()) == 8


@pytest.mark.parametrize("stays_up", [False, True])
def test_out_of_memory_on_a_request_is_answered_after_a_relaunch(serve, stand_in, stays_up):
    gateway = serve(engine=str(stand_in))
    stand_in.set(needs={"--fit-target": [2000, ANY]}, when="prompt", stays_up=stays_up)
    assert gateway.say() == GREETING
    assert gateway.metric("gateway_engine_restarts_total", reason="out_of_memory") == 2


@pytest.mark.only_on(resources.WITH_MTP)
def test_mtp_with_vision_is_found_out_by_the_proof(serve):
    gateway = serve({"mmproj": resources.model("mmproj")})
    assert "draft-mtp" not in gateway.status()["argv"]
    assert gateway.say(image(768)) == SAW_IMAGE
    assert gateway.status()["restarts"] == 1
    gateway.stop()
    assert serve({"mmproj": resources.model("mmproj")}).status()["restarts"] == 0


@pytest.mark.only_on(resources.WITH_MTP)
def test_mtp_with_vision_that_passes_the_proof_is_found_out_by_a_request(serve, stand_in):
    stand_in.set(refuse="image_url")  # Only the proof's image is kept from the engine.
    gateway = serve({"mmproj": resources.model("mmproj")}, engine=str(stand_in))
    stand_in.set(refuse=None)
    assert "draft-mtp" in gateway.status()["argv"]
    assert gateway.say(image(768)) == SAW_IMAGE
    assert "draft-mtp" not in gateway.status()["argv"]


@pytest.mark.only_on(resources.NEWEST)
@pytest.mark.parametrize(
    ("args", "tried"),
    [
        ("-cmoe --moe-cache-mib 4000", [(4000, None), (2000, None), (1000, None)]),
        ("--moe-cache-mib 20000", [(20000, None), (10000, None), (10000, 1536)]),
    ],
)
def test_expert_cache_shrinks_where_fit_cannot_help(serve, stand_in, args, tried):
    cache, margin = tried[-1]
    stand_in.set(
        devices=[resources.CARD],
        needs={"--moe-cache-mib": [0, cache], "--fit-target": [margin or 0, ANY]},
    )
    serve({"args": args}, engine=str(stand_in))
    assert values(stand_in, "--moe-cache-mib", "--fit-target") == tried


def test_smaller_settings_last_only_while_another_program_holds_the_card(start, stand_in):
    def with_free(mebibytes, **more):
        stand_in.set(devices=[f"CUDA0: Card (12000 MiB, {mebibytes} MiB free)"], **more)

    def is_smaller(status):
        return "--fit-target" in status["argv"]

    config = config_of(engine=str(stand_in))
    with_free(3000, needs={"--fit-target": [1500, 9999]})
    start(config).ready().stop()
    gateway = start(config).ready()
    assert is_smaller(gateway.status()) and gateway.status()["restarts"] == 0
    with_free(11000, needs={})
    wait_for(lambda: not is_smaller(gateway.status()))
    assert gateway.say() == GREETING and gateway.status()["restarts"] == 0
