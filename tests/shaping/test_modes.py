from dataclasses import replace

import pytest

from llama_gateway.catalog.header import Header
from llama_gateway.dialects.openai import COMPLETIONS
from llama_gateway.errors import NotFound
from tests.support.facts import shaped, tiny_profile
from tests.support.running import user

MODES = {"modes": {"review": {"thinking": True, "temperature": 0.4}, "cold": {"temperature": 0}}}
ALIASES = {
    "fast": {"mode": "instruct", "max_tokens": 512, "temperature": 0.2},
    "capped": {"max_tokens": 100},
}


def kwargs(**values):
    return {"chat_template_kwargs": values}


def of_family(architecture):
    return replace(tiny_profile(), header=Header({"general.architecture": architecture}, {}))


@pytest.mark.parametrize(
    ("request_", "model", "mode", "thinking"),
    [
        ({"model": "m:coding", **kwargs(enable_thinking="false")}, {}, "instruct", False),
        ({"model": "m:coding", **kwargs(enable_thinking=True)}, {}, "coding", True),
        ({"model": "m:coding", "reasoning_effort": "none"}, {}, "coding", True),
        ({"model": "fast", "reasoning_effort": "high"}, {}, "instruct", False),
        ({"model": "m:cold", "think": True}, MODES, "cold", True),
        ({"model": "m:cold"}, MODES, "cold", False),
        ({"reasoning_effort": "high"}, {"default_mode": "coding"}, "coding", True),
        ({"think": False}, {"default_mode": "review", **MODES}, "instruct", False),
        ({"max_tokens": 9000}, kwargs(enable_thinking=False), "instruct", False),
        ({"max_tokens": 9000}, {"args": "--reasoning off"}, "instruct", False),
        ({"max_tokens": 9000}, {"args": "--reasoning-budget 0"}, "instruct", False),
        ({}, {"args": """--chat-template-kwargs '{"enable_thinking": true}'"""}, "thinking", True),
        ({"max_tokens": 7999}, {}, "instruct", False),
        ({"model": "capped", "max_completion_tokens": 8000}, {}, "thinking", True),
        ({}, {"args": "-n 32768"}, "instruct", False),
        (kwargs(enable_thinking=None), {}, "instruct", False),
    ],
)
def test_first_match_decides(request_, model, mode, thinking):
    result = shaped(request_, model, aliases=ALIASES)
    assert (result.mode, result.body["chat_template_kwargs"]["enable_thinking"]) == (mode, thinking)


@pytest.mark.parametrize(
    ("off", "on"),
    [
        ({"reasoning_effort": "none"}, {"reasoning_effort": "ultra"}),
        ({"reasoning": {"enabled": False, "effort": "high"}}, {"reasoning": {"enabled": True}}),
        ({"reasoning": {"effort": "minimal"}}, {"reasoning": {"effort": "low"}}),
        ({"think": False}, {"think": "high"}),
        ({"thinking": {"type": "disabled"}}, {"thinking": {"type": "adaptive"}}),
        ({"enable_thinking": False}, {"enable_thinking": True}),
        ({"messages": user("Is it so? /no_think")}, {"messages": user("/think Is it so?")}),
    ],
)
def test_every_client_spelling(off, on):
    assert not shaped(off, {"default_mode": "thinking"}).thinking
    assert shaped(on, {"default_mode": "instruct"}).thinking


def test_overruled_spelling_is_kept_from_later_builds():
    assert (
        "reasoning_effort" not in shaped({"model": "m:thinking", "reasoning_effort": "none"}).body
    )


@pytest.mark.parametrize(
    ("architecture", "mode", "expected"),
    [
        ("qwen35moe", "thinking", (1.0, 0.95, 20, 0, 1.5, 1.0)),
        ("qwen35moe", "coding", (0.6, 0.95, 20, 0, 0, 1.0)),
        ("qwen35moe", "instruct", (0.7, 0.8, 20, 0, 1.5, 1.0)),
        ("qwen35", "thinking", (1.0, 0.95, 20, 0, 0, 1.0)),
        ("gemma4", "instruct", (1.0, 0.95, 64, None, None, None)),
        ("gpt-oss", "coding", (1.0, 1.0, None, None, None, None)),
        ("llama", "thinking", (None,) * 6),
    ],
)
def test_family_values(architecture, mode, expected):
    body = shaped({"model": f"m:{mode}"}, profile=of_family(architecture)).body
    keys = ("temperature", "top_p", "top_k", "min_p", "presence_penalty", "repeat_penalty")
    assert tuple(map(body.get, keys)) == expected


@pytest.mark.parametrize(
    ("request_", "effort"), [({}, "low"), ({"reasoning_effort": "high"}, "high")]
)
def test_family_with_no_off_switch_gets_an_effort(request_, effort):
    assert (
        shaped(request_, profile=of_family("gpt-oss")).body["chat_template_kwargs"][
            "reasoning_effort"
        ]
        == effort
    )


@pytest.mark.parametrize(
    ("request_", "temperature"),
    [
        ({"model": "fast", "temperature": 0}, 0),
        ({"model": "fast", "temperature": None}, 0.2),
        ({"model": "m:review"}, 0.4),
        ({"model": "m:instruct"}, 0.7),
        ({"model": "capped"}, 0.55),
        ({"think": True}, 0.55),
    ],
)
def test_sampling_order(request_, temperature):
    model = {**MODES, "args": "--temp 0.55"}
    assert shaped(request_, model, aliases=ALIASES).body["temperature"] == temperature


def test_template_kwargs_merge_by_key():
    result = shaped(kwargs(b=2, preserve_thinking="true"), kwargs(a=1, b=1))
    assert result.body["chat_template_kwargs"] == {
        "a": 1,
        "b": 2,
        "preserve_thinking": True,
        "enable_thinking": False,
    }


def test_raw_prompts_get_no_family_penalties():
    body = shaped({"prompt": "x", "repetition_penalty": 1.1}, dialect=COMPLETIONS).body
    assert (body["temperature"], body["repeat_penalty"], "presence_penalty" in body) == (
        0.7,
        1.1,
        False,
    )


@pytest.mark.parametrize(
    ("request_", "model", "limit", "budget"),
    [
        ({"max_tokens": 200}, {}, 200, 100),
        ({"max_tokens": 20000}, {}, 20000, 15904),
        ({"max_tokens": 65536}, {}, 32768, 28672),
        ({"max_tokens": 1}, {}, 1, 1),
        ({"max_tokens": -1}, {}, None, None),
        ({"n_predict": 10, "max_completion_tokens": 20, "max_tokens": 30}, {}, 10, 5),
        ({"model": "capped", "max_tokens": 300}, {}, 100, 50),
        ({"model": "capped", "max_tokens": 30}, {}, 30, 15),
        ({"max_tokens": 200, "thinking_budget_tokens": 190}, {}, 200, 190),
        ({"thinking_budget_tokens": 0}, {}, None, 1),
        ({"thinking": {"type": "enabled", "budget_tokens": 70}}, {}, None, 70),
        ({"max_tokens": 200}, {"args": "--reasoning-budget 40"}, 200, 40),
        ({}, {"args": "-n 300"}, 300, 150),
    ],
)
def test_limit_and_budget(request_, model, limit, budget):
    body = shaped(request_ | kwargs(enable_thinking=True), model, aliases=ALIASES).body
    assert (body.get("max_tokens"), body.get("thinking_budget_tokens")) == (limit, budget)


def test_unknown_model_can_be_an_error_that_lists_the_names():
    with pytest.raises(NotFound, match="m, m:instruct, m:thinking, m:coding"):
        shaped({"model": "other"}, unknown_model="error")
