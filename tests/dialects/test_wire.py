import orjson
import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.dialects.errors import openai_error
from llama_gateway.dialects.request_body import parse_body
from llama_gateway.dialects.wire import DONE, KEEP_ALIVE, EventParser, data_event
from llama_gateway.errors import InvalidRequest, Unavailable


@given(st.lists(st.text()), st.sets(st.integers(0, 400)), st.booleans())
def test_stream_is_read_alike_however_it_is_cut(texts, cuts, crlf):
    events = [{"text": f"{text}é🦙\n"} for text in texts]
    stream = KEEP_ALIVE.join(map(data_event, events)) + DONE
    stream = stream.replace(b"\n", b"\r\n") if crlf else stream
    edges, parser = [0, *sorted(cuts), None], EventParser()
    pieces = [stream[edges[index] : edges[index + 1]] for index in range(len(cuts) + 1)]
    assert [event for piece in pieces for event in parser.feed(piece)] == events
    assert parser.done


@given(st.lists(st.binary() | st.sampled_from([b"data: ", b"error: ", b"\n", b"[1]", b"{}"])))
def test_any_bytes_give_only_objects(pieces):
    parser = EventParser()
    assert all(isinstance(event, dict) for piece in pieces for event in parser.feed(piece))


@given(st.text())
def test_any_object_is_read_and_half_of_one_is_refused(text):
    raw = orjson.dumps({"a": text})
    assert parse_body(raw, 128, 1000) == ({"a": text}, 2, False)
    with pytest.raises(InvalidRequest, match="not valid JSON"):
        parse_body(raw[:-1], 128, 1000)


@given(st.binary())
def test_any_bytes_are_read_or_refused(raw):
    try:
        assert isinstance(parse_body(raw, 128, 1000).request, dict)
    except InvalidRequest as error:
        assert error.status == 400


def nested(depth):
    return b'{"a":' + b"[" * (depth - 1) + b"]" * (depth - 1) + b',"b":"{{[["}'


@pytest.mark.parametrize("depth", [129, 2000, 200_000])
def test_nesting_limit(depth):
    assert parse_body(nested(128), 128, 10**6)
    with pytest.raises(InvalidRequest, match="json_depth"):
        parse_body(nested(depth), 128, 10**6)


def test_unrelated_errors_avoid_the_words_that_hermes_misreads():
    said = openai_error(Unavailable("n_ctx_slot = 8; Context size, max_tokens; timed out"))
    assert said["error"]["message"] == "context = 8; context, output cap; took too long"
