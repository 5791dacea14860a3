"""Carrying on with a real vocabulary and real templates, judged by the engine's own log."""

from itertools import islice

import pytest

from tests.support import resources
from tests.support.running import events_of, text_of
from tests.support.workloads import tokens_read

THINKING = {"model": "tiny:thinking"}


def gateway_with(serve, template, args=""):
    return serve({"model": resources.model_with_real_vocabulary(template), "args": args})


def interrupted(gateway, cue, **fields):
    with gateway.stream(cue, max_tokens=300, **THINKING, **fields) as lines:
        first = list(islice(lines, 20))
        gateway.chat(max_tokens=2, headers={"X-Priority": "high"})
        return events_of([*first, *lines])


@pytest.mark.only_on(resources.NEWEST)
@pytest.mark.parametrize(
    ("template", "cue", "written"),
    [
        ("qwen", "hi", "<think>\nFine.\n</think>\n\nAnswer tick clock"),
        ("qwen", "[blank]", "<think>\nBlank.\n\n</think>\n\nAnswer tick clock"),
        ("gemma", "[gemma]", "<|channel>thought\nGem!\n<channel|>Answer tick clock"),
    ],
)
def test_prefill_is_what_the_model_wrote(serve, tmp_path, template, cue, written):
    (folder := tmp_path / "prompts").mkdir()
    gateway = gateway_with(serve, template, f"--log-prompts-dir {folder}")
    assert text_of(interrupted(gateway, cue)).startswith("Answer" + " tick clock" * 140)
    (resumed,) = (text for path in folder.iterdir() if " tick clock" in (text := path.read_text()))
    assert written in resumed


@pytest.mark.only_on(resources.NEWEST)
def test_thought_that_spells_its_closing_tag_stays_a_thought(serve):
    events = interrupted(gateway_with(serve, "qwen"), "[quote]", thinking_budget_tokens=200)
    assert text_of(events, "reasoning_content").startswith("Quote </think>" + " secret plan" * 90)
    assert text_of(events).startswith("Answer tick")


def test_long_thought_that_dies_after_a_full_stop_is_not_read_again(serve):
    gateway = gateway_with(serve, "qwen")
    before, reply = tokens_read(gateway), gateway.chat("[dies]", max_tokens=200, **THINKING)
    assert reply["choices"][0]["message"]["content"].startswith("Answer tick clock")
    assert tokens_read(gateway) - before < reply["timings"]["prompt_n"] + 10
