"""Loops are found, and files that only look repetitive are written whole."""

import hashlib
import json
import random
from pathlib import Path

import pytest

from llama_gateway.slips.loops import AnswerLoops, ThoughtLoops
from tests.support.samples import first_alarm

PROSE = "".join(path.read_text() for path in sorted(Path(__file__).parents[2].glob("docs/*.md")))
WORDS = sorted({word for word in PROSE.split() if word.isalpha() and word.islower()})


def sentences(count, seed=1):
    chance = random.Random(seed)
    return [" ".join(chance.choices(WORDS, k=11)).capitalize() + ". " for _ in range(count)]


def digest(n):
    return hashlib.sha256(str(n).encode()).hexdigest()


def lines(line, count=1000):
    return "".join(f"{line(n)}\n" for n in range(count))


FILES = {
    "hex dump of zeros": lines(lambda n: f"{16 * n:08x}  {'00 ' * 16} |{'.' * 16}|"),
    "plain hex dump": lines(lambda n: "ff " * 16),
    "C array": lines(lambda n: "    " + "0x00, " * 12),
    "one row of zeros": "[" + "0, " * 20_000,
    "nulls": lines(lambda n: "  null,", 5000),
    "matrix": lines(lambda n: " ".join(["0.0"] * 20)),
    "text grid": lines(lambda n: "#" + "." * 60 + "#"),
    "letter grid": lines(lambda n: "W " + "o " * 30 + "W"),
    "tile map": lines(lambda n: json.dumps(["grass"] * 12) + ","),
    "Markdown table": lines(lambda n: "| empty | empty | 0 |", 2000),
    "HTML table": lines(lambda n: "<tr>" + "<td></td>" * 8 + "</tr>"),
    "CSV": lines(lambda n: f"{n},sensor,ok,0.0,the reading was within its range"),
    "equal CSV rows": lines(lambda n: "sensor,ok,0.0", 3000),
    "lock file": lines(
        lambda n: f'[[package]]\nname = "p{n}"\nhash = "{digest(n)}"\noptional = false'
    ),
    "test cases": lines(
        lambda n: f"def test_case_{n}():\n" + "    # Check that the result is as we expect.\n" * 9
    ),
    "test cases in words": lines(
        lambda n: f"Case {n}: Open the page and log in. Press the button at the top. It must work."
    ),
    "a document and its copy": "".join(sentences(250)) * 2,
    "form letters": lines(lambda n: f"Dear guest {n}.\n" + "".join(sentences(12)), 60),
}


@pytest.mark.parametrize("name", FILES)
def test_repetitive_file_is_written_whole(name):
    text = FILES[name]
    assert len(text) > 25_000
    assert first_alarm(AnswerLoops(), text) is None
    assert first_alarm(AnswerLoops(is_json=True), json.dumps({"content": text})) is None


@pytest.mark.parametrize(
    "cycle",
    [
        "tick tock ",
        "again",
        "Done\n\n",
        "</item>",
        "\n ",
        "No, let me try that again.\n",
        "我再试一次",
    ],
)
def test_exact_cycle_is_ended_late(cycle):
    text = PROSE[:3000] + cycle * 12_000
    assert 13_000 <= first_alarm(AnswerLoops(), text) < 15_000
    assert first_alarm(AnswerLoops(is_json=True), json.dumps(text, ensure_ascii=False)) < 15_000


def test_zeros_without_end_are_ended_at_last():
    assert 190_000 < first_alarm(AnswerLoops(), "0, " * 80_000) < 210_000


def test_deliberation_that_is_repeated_once_is_a_loop():
    text = "".join(f"Wait, {sentence}" for sentence in sentences(200))
    assert len(text) + 9000 < first_alarm(AnswerLoops(), 2 * text) < len(text) + 12_000


def test_prose_that_comes_back_to_the_same_sentences_is_a_loop():
    text = "".join(random.Random(1).choices(sentences(25), k=300))
    assert 10_000 < first_alarm(AnswerLoops(), text) < 13_000


@pytest.mark.parametrize(
    "step",
    [
        lambda n: "Let me think again.",
        lambda n: f"Wait, I'll check if I should mention {WORDS[7 * n]}. No.\n\nOkay, done.\n",
        lambda n: "".join(sentences(8)),
    ],
    ids=["cycle", "template", "paragraph"],
)
def test_thought_loop_is_found_soon(step):
    assert 5000 < first_alarm(ThoughtLoops(), PROSE[:5000] + lines(step, 100)) < 8200


def test_long_thought_with_a_list_of_figures_goes_on():
    figures = lines(lambda n: f"- offset={7 * n}: pages {n}, {n + 3} of {digest(n)[:4]}", 60)
    assert first_alarm(ThoughtLoops(), PROSE[:20_000] + figures + PROSE[20_000:40_000]) is None
