"""Embeddings and reranking, in the forms that their clients read."""

import base64
import math
import struct
from collections.abc import Callable
from typing import NamedTuple

from llama_gateway.config.settings import Kind
from llama_gateway.dialects.fields import as_text, as_whole, wrong
from llama_gateway.dialects.wire import Json


class Route(NamedTuple):
    kind: Kind
    engine_path: str
    request: Callable[[Json], Json]
    reply: Callable[[Json, Json, dict[str, str]], Json]


def embedding_request(request: Json) -> Json:
    texts = request.get("input")
    if not texts or not isinstance(texts, str | list):
        raise wrong("input", "a string or an array, and not empty")
    if request.get("encoding_format") not in (None, "float", "base64"):
        raise wrong("encoding_format", "float or base64")
    if (
        dimensions := as_whole(request.get("dimensions"), "dimensions")
    ) is not None and dimensions < 1:
        raise wrong("dimensions", "1 or more")
    return request | {"encoding_format": "float"}


def embedding_reply(reply: Json, request: Json, adjustments: dict[str, str]) -> Json:
    dimensions = as_whole(request.get("dimensions"), "dimensions")
    for item in reply["data"]:
        vector = item["embedding"]
        if dimensions and dimensions > len(vector):
            raise wrong("dimensions", f"at most {len(vector)}, which is what the model gives")
        if dimensions and dimensions < len(vector):
            norm = math.hypot(*vector[:dimensions]) or 1
            vector = [value / norm for value in vector[:dimensions]]
            adjustments["dimensions-cut"] = "The vectors were shortened and normalised again."
        if request.get("encoding_format") == "base64":
            vector = base64.b64encode(struct.pack(f"<{len(vector)}f", *vector)).decode()
        item["embedding"] = vector
    return reply


def rerank_request(request: Json) -> Json:
    documents = request.get("documents", request.get("texts"))
    if not documents or not isinstance(documents, list):
        raise wrong("documents", "an array of strings, and not empty")
    texts = [
        as_text(entry.get("text") if isinstance(entry, dict) else entry, f"documents[{index}]")
        for index, entry in enumerate(documents)
    ]
    top = as_whole(request.get("top_n"), "top_n")
    others = {key: value for key, value in request.items() if key != "texts"}
    query = as_text(request.get("query"), "query")
    return others | {
        "query": query,
        "documents": texts,
        "top_n": min(top, len(texts)) if top and top > 0 else len(texts),
    }


def rerank_reply(reply: Json, request: Json, adjustments: dict[str, str]) -> Json:
    """LightRAG reads `results`, and Continue reads `data`."""
    if request.get("return_documents"):
        texts = rerank_request(request)["documents"]
        for result in reply["results"]:
            result["document"] = {"text": texts[result["index"]]}
    return reply | {"data": reply["results"]}


EMBEDDINGS = Route("embedding", "/v1/embeddings", embedding_request, embedding_reply)
RERANK = Route("rerank", "/v1/rerank", rerank_request, rerank_reply)
