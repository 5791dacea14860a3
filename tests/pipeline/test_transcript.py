"""Several runs on the engine read as one reply."""

import pytest

from llama_gateway.dialects.base import Form
from llama_gateway.pipeline.transcript import Transcript


def test_every_chunk_has_the_first_ones_id_and_time():
    transcript, stamps = Transcript(Form.CHAT), []
    for run, seconds in (("a", (10, 11)), ("b", (12, 13))):
        transcript.begin_run()
        for created in seconds:
            chunk = {"id": run, "created": created, "choices": [{"delta": {"content": "word"}}]}
            assert transcript.accept(chunk)
            stamps.append((chunk["id"], chunk["created"]))
    assert stamps == [("a", 10)] * 4


@pytest.mark.parametrize(
    ("field", "piece", "is_whole"),
    [
        ("reasoning_content", " word", True),
        ("reasoning_content", "好", True),
        ("reasoning_content", " Done.", False),
        ("content", " Done.", True),
        ("content", "\n\n", False),
    ],
)
def test_reply_is_not_cut_where_a_token_may_be_split(field, piece, is_whole):
    transcript = Transcript(Form.CHAT)
    transcript.accept({"choices": [{"delta": {field: piece}}]})
    assert transcript.ends_with_whole_token == is_whole
