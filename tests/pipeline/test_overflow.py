"""What cannot fit is refused without a slot, and what would fit never is."""

from pathlib import Path

import pytest

from llama_gateway.catalog.header import read_header
from llama_gateway.shaping.size import least_image_tokens
from tests.support import resources
from tests.support.running import GREETING, Gateway, config_of, user
from tests.support.samples import SAW_IMAGE, image

CONTEXT = 2048


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    model = {"context": CONTEXT, "mmproj": resources.model("mmproj"), "mtp": "off"}
    config = config_of(models={"tiny": model | {"preempt": False}, "idle": model})
    with Gateway(tmp_path_factory.mktemp("overflow"), config) as running:
        yield running.ready()


@pytest.mark.parametrize(
    ("path", "fields", "param"),
    [
        ("/v1/chat/completions", {"messages": user("x" * 4_000_000)}, "messages"),
        ("/v1/chat/completions", {"messages": user("x" * 20_000)}, "messages"),
        ("/v1/chat/completions", {"messages": user(image(2000) * 20)}, "messages"),
        ("/v1/chat/completions", {"messages": user("x" * 4_000_000), "model": "idle"}, "messages"),
        ("/v1/messages", {"messages": user("x" * 400) * 1000}, "messages"),
        ("/v1/responses", {"input": "x" * 4_000_000}, "input"),
        ("/v1/completions", {"prompt": ["a", "x" * 4_000_000]}, "prompt"),
    ],
    ids=["4 MB", "counted", "images", "unloaded", "messages", "responses", "list"],
)
def test_refused_without_a_slot(small, path, fields, param):
    error = small.http.post(path, json=fields).json()["error"]
    assert (error["code"], error["param"]) == ("context_length_exceeded", param)
    assert f"maximum context length is {CONTEXT} tokens" in error["message"]
    assert small.http.get("/admin/requests").json()["requests"][0]["queue_wait"] is None
    assert small.status("idle")["state"] == "stopped"


@pytest.mark.parametrize(
    "messages",
    [
        user("\n</parameter>\n" * 2000),
        user(" " * 1_000_000 + "hi"),
        [*user("a"), {"role": "assistant", "content": "t" * 10**6 + "</think>b"}, *user("c")],
        [*user("a"), {"role": "assistant", "reasoning_content": "t" * 10**6}, *user("c")],
    ],
    ids=["long tokens", "trimmed", "inline thought", "dropped thought"],
)
def test_large_request_that_fits_is_answered(small, messages):
    options = {"chat_template_kwargs": {"preserve_thinking": False}}
    assert small.say(messages=messages, **options) == GREETING


@pytest.mark.parametrize("side", [40, 700, 1400])
def test_an_images_tokens_are_never_overrated(small, side):
    reply = small.chat(image(side))
    least = least_image_tokens([(side, side)], read_header([Path(resources.model("mmproj"))]), ())
    assert reply["choices"][0]["message"]["content"] == SAW_IMAGE
    assert 0 <= reply["usage"]["prompt_tokens"] - least < 150
