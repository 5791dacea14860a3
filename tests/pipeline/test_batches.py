"""Embeddings and reranking go to the engine in pieces."""

import socket

import orjson
import pytest

from tests.support import resources
from tests.support.running import wait_for

TEXTS = [f"{'a ' * (n % 7)}b {'c ' * (n % 11)}" for n in range(50)]


def embed(gateway, inputs, **options):
    response = gateway.http.post("/v1/embeddings", json={"input": inputs}, **options)
    assert response.status_code == 200, response.text
    return response.json()


def test_pieces_read_as_one_reply(gateway):
    whole, singles = embed(gateway, TEXTS), [embed(gateway, text) for text in TEXTS]
    assert [item["index"] for item in whole["data"]] == list(range(50))
    for item, single in zip(whole["data"], singles, strict=True):
        assert item["embedding"] == pytest.approx(single["data"][0]["embedding"], abs=1e-3)
    assert whole["usage"]["prompt_tokens"] == sum(s["usage"]["prompt_tokens"] for s in singles)


def test_best_documents_are_chosen_across_pieces(gateway):
    def rank(documents, **more):
        body = {"query": "a", "documents": documents, **more}
        return gateway.http.post("/v1/rerank", json=body).json()["results"]

    scores = [rank([text])[0]["relevance_score"] for text in TEXTS]
    best = rank(TEXTS, top_n=3, return_documents=True)
    assert [r["relevance_score"] for r in best] == pytest.approx(sorted(scores)[:-4:-1], abs=1e-3)
    assert [r["document"]["text"] for r in best] == [TEXTS[r["index"]] for r in best]


def test_batch_gives_way_and_ends_with_its_client(serve):
    gateway = serve({"model": resources.model("encoder"), "kind": "embedding"})
    body = orjson.dumps({"input": ["a b " * 400] * 20_000})
    head = b"POST /embeddings HTTP/1.1\r\nX-Priority: low\r\nContent-Length: %d\r\n\r\n" % len(body)
    with socket.create_connection(("127.0.0.1", gateway.http.base_url.port)) as connection:
        connection.sendall(head + body)
        gateway.await_status(running=1)
        assert len(embed(gateway, "a", headers={"X-Priority": "high"})["data"]) == 1
        assert gateway.metric("gateway_preemptions_total") == 1
    gateway.await_status(running=0, queued=0)
    wait_for(lambda: not gateway.http.get("/slots").json()[0]["is_processing"])
    assert gateway.metric("llamacpp:n_decode_total") < 10_000


@pytest.mark.parametrize("slots", [1, 2])
def test_recurrent_model_embeds_one_text_again_and_again(serve, slots):
    model = {"model": resources.model("plain"), "kind": "embedding", "args": "--pooling last"}
    gateway = serve(model | {"slots": slots, "context": 512})
    replies = [embed(gateway, texts) for texts in (["same"] * 3, "same", ["same", "sam", "same"])]
    vectors = [item["embedding"] for reply in replies for item in reply["data"]]
    assert [vector == pytest.approx(vectors[0]) for vector in vectors].count(True) >= 6
    assert (len(vectors), gateway.status()["restarts"]) == (7, 0)
