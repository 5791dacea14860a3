import re

import pytest

from llama_gateway.config.values import GIB, MIB
from llama_gateway.errors import ConfigError
from llama_gateway.launch.advice import blockers, slow_cpu_warning, warnings
from llama_gateway.launch.binary import inspect_binary
from tests.support import resources
from tests.support.facts import machine, plan_of, tiny_profile
from tests.support.resources import WITHOUT_FIT, WITHOUT_MTP
from tests.support.running import BareEngine


def line(plan):
    return " ".join(plan.argv[1:]) + " "


def notes(plan):
    return "\n".join(plan.notes)


def test_defaults():
    assert line(plan_of(hardware=machine(24, 64))) == (
        "--model m.gguf --ctx-size 32768 --parallel 1 --spec-type draft-mtp --spec-draft-n-max 2 "
        "--spec-draft-p-min 0.75 --jinja --metrics --no-webui --threads-http 17 --cache-ram 8192 "
    )


@pytest.mark.parametrize(
    ("args", "kept", "placement"),
    [
        ("-ngl 99 -fit on", False, "fit"),
        ("-ngl all -fitt 1536", False, "fit"),
        ("-ngl 42 -fitt 1536", False, "fit"),
        ("-ngl 40 -fitt 1536", True, "manual"),
        ("-ngl 99 --n-cpu-moe 36 -fit on", True, "manual"),
        ("-ngl 99 -fit off -fitt 1536", True, "manual"),
        ("-ngl 999", True, "all"),
    ],
)
def test_fit_is_left_free_and_manual_placement_respected(args, kept, placement):
    plan = plan_of({"args": args})
    assert ("-ngl" in plan.argv, plan.placement) == (kept, placement)
    assert ("Dropped `-ngl" in notes(plan)) != kept


def test_build_with_no_fit_points_to_the_manual_recipe():
    plan = plan_of({"fit_target": 1536, "args": "-ngl all -fit on -ctxcp 8"}, build=WITHOUT_FIT)
    assert "qwen3.6-12gb-manual" in notes(plan)
    assert "-ngl 999 --ctx-checkpoints 8 " in line(plan)
    assert "fit" not in line(plan)


def test_no_head_or_no_mtp_serves_without_and_says_so():
    headless = plan_of({"mtp": 2}, header=tiny_profile("plain").header)
    old = plan_of(
        {"args": "--spec-type mtp --spec-draft-n-min 1 --cache-idle-slots"}, build=WITHOUT_MTP
    )
    assert "The file has no MTP head" in notes(headless)
    assert "This build has no MTP" in notes(old)
    assert "Dropped `--cache-idle-slots`" in notes(old)
    assert not re.search("spec|draft|idle", line(headless) + line(old))


@pytest.mark.parametrize(
    ("behaviour", "args", "expected"),
    [
        ({}, "--spec-type mtp --draft-max 3", "--spec-type draft-mtp --spec-draft-n-max 3 "),
        ({}, "--spec-type ngram-mod,mtp", "--spec-type ngram-mod,draft-mtp "),
        ({"old_mtp": True}, "--spec-type draft-mtp", "--spec-type mtp "),
        ({"newer": True}, "--no-mmap", "--load-mode none "),
        ({"newer": True}, "--mlock", "--load-mode mmap+mlock "),
        ({"newer": True}, "--no-mmap --mlock", "--load-mode mlock "),
        ({"newer": True}, "--direct-io", "--load-mode dio "),
        ({"newer": True}, "--checkpoint-every-n-tokens 2048", "--checkpoint-min-step 2048 "),
        ({}, "--checkpoint-min-step 2048", "--checkpoint-every-n-tokens 2048 "),
        ({}, "--load-mode mlock", "--no-mmap --mlock "),
        ({}, "-fa --top_k=5", "-fa on --top-k 5 "),
    ],
)
def test_flags_are_translated_both_ways(stand_in, tmp_path, behaviour, args, expected):
    stand_in.set(**behaviour)
    assert expected in line(plan_of({"args": args}, engine=inspect_binary(stand_in.path, tmp_path)))


def test_flags_are_learned_once_for_each_binary(stand_in, tmp_path):
    assert not inspect_binary(stand_in.path, tmp_path).has("--load-mode")
    stand_in.set(newer=True)
    assert not inspect_binary(stand_in.path, tmp_path).has("--load-mode")
    stand_in.path.write_text(stand_in.path.read_text() + "\n")
    assert inspect_binary(stand_in.path, tmp_path).has("--load-mode")


@pytest.mark.parametrize(
    ("args", "message"),
    [
        ("--flash-atn on", "Did you mean --flash-attn?"),
        ("--threads", "needs a value"),
        ("--mlock yes", "takes no value"),
    ],
)
def test_wrong_flag(args, message):
    with pytest.raises(ConfigError, match=re.escape(message)):
        plan_of({"args": args})


def test_flags_that_would_hurt_are_dropped_with_a_note():
    plan = plan_of({"slots": 2, "args": "-kvu --reasoning-budget 50 --tools all --media-path /"})
    assert not re.search("kvu|budget|tools|media", line(plan))
    assert notes(plan).count("Dropped") == 4


def test_estimate_matches_the_published_figures():
    assert plan_of({"context": 65536, "mtp": "off"}).need.kv == 1280 * MIB
    assert round(plan_of({"mtp": 2}).need.recurrent / MIB) == 188
    assert plan_of({"context": 131072, "mtp": "off"}).need.kv == pytest.approx(2.7e9, rel=0.01)


@pytest.mark.parametrize(
    ("name", "model"),
    [
        ("mtp", {"context": 65536, "slots": 16, "mtp": 4}),
        ("mtp", {"context": 8192, "slots": 32, "mtp": "off", "args": "-fa on -ctk q8_0 -ctv q4_0"}),
        ("plain", {"context": 4000, "slots": 32}),
    ],
)
def test_estimate_is_within_a_tenth_of_the_engines_buffers(tmp_path, name, model):
    plan = plan_of(model, header=tiny_profile(name).header)
    with BareEngine(
        tmp_path, *plan.argv[3:], "-m", resources.model(name), "-lv", 4, "-fit", "off"
    ) as bare:
        log = bare.log
    for kind, estimate in {
        "model": plan.need.weights,
        "KV": plan.need.kv,
        "RS": plan.need.recurrent,
    }.items():
        reported = sum(map(float, re.findall(rf"{kind} buffer size = +([\d.]+) MiB", log)))
        assert estimate / MIB == pytest.approx(reported, rel=0.1), kind


def test_prompt_cache_is_sized_from_the_ram_that_is_left():
    sizes = [
        plan_of({"context": "128k"}, hardware=machine(12, ram)).cache_bytes / GIB
        for ram in (20, 32, 64)
    ]
    assert sizes == [0.75, 6.75, 8]
    assert plan_of({"args": "--cache-ram 100"}).cache_bytes == 100 * MIB


@pytest.mark.parametrize(
    ("model", "hardware", "message"),
    [
        ({}, machine(12, 16), "Little RAM is left"),
        ({"args": "-ngl 24"}, machine(), "splits whole layers (there are 42)"),
        ({"args": "--mlock"}, machine(memlock_limit=8 * MIB), "ulimit -l"),
        ({"slots": 2}, machine(), "the recurrent state of another"),
        ({"context": 32768}, machine(), "small for an agent"),
        ({"args": "-ngl 99"}, machine(), "Set `fit_target`"),
        ({}, machine(0, 64, gpu_vendors=("NVIDIA",)), "has a GPU (NVIDIA), but this engine cannot"),
    ],
)
def test_warnings(model, hardware, message):
    (warning,) = warnings(plan_of({"context": 65536, **model}, hardware=hardware))
    assert message in warning


def test_a_sound_plan_has_no_warning():
    plan = plan_of({"context": "128k", "fit_target": 1536})
    assert warnings(plan) + blockers(plan) == []


def test_what_cannot_work():
    assert "needs flash attention" in blockers(plan_of({"args": "-ctv q8_0 -fa off"}))[0]
    assert "more than VRAM and RAM" in blockers(plan_of(hardware=machine(8, 8)))[0]


def test_build_with_no_avx_matters_only_with_weights_in_ram():
    plain = "I system_info: n_threads = 2 / 2 | CPU : SSE3 = 1 | LLAMAFILE = 1 |"
    assert "uses no AVX" in slow_cpu_warning(plan_of(), [plain])
    assert not slow_cpu_warning(plan_of(), [plain + " AVX = 1 |"])
    assert not slow_cpu_warning(plan_of(hardware=machine(48)), [plain])
