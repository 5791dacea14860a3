"""Runs in LightRAG's environment: indexes and queries, with the .env in the working folder."""

import asyncio
import json
import os
from functools import partial

from lightrag import LightRAG, QueryParam
from lightrag.llm.openai import openai_complete_if_cache, openai_embed
from lightrag.rerank import cohere_rerank
from lightrag.utils import EmbeddingFunc, Tokenizer


class Characters:
    """Its default tokenizer would download a vocabulary."""

    def encode(self, text, **_):
        return list(map(ord, text))

    def decode(self, tokens):
        return "".join(map(chr, tokens))


def binding(prefix):
    names = {"model": "MODEL", "base_url": "BINDING_HOST", "api_key": "BINDING_API_KEY"}
    return {argument: os.environ[f"{prefix}_{name}"] for argument, name in names.items()}


async def complete(prompt, **options):
    return await openai_complete_if_cache(prompt=prompt, **binding("LLM"), **options)


async def main():
    embed = partial(openai_embed.func, **binding("EMBEDDING"))
    rag = LightRAG(
        working_dir="index",
        llm_model_func=complete,
        embedding_func=EmbeddingFunc(embedding_dim=int(os.environ["EMBEDDING_DIM"]), func=embed),
        rerank_model_func=partial(cohere_rerank, **binding("RERANK")),
        min_rerank_score=0,
        tokenizer=Tokenizer("characters", Characters()),
    )
    await rag.initialize_storages()
    await rag.ainsert(["Llamas live in the Andes.", "Alpacas live there too."])
    answer = await rag.aquery("Llamas live in the Andes.", QueryParam(mode="mix"))
    print(json.dumps({"documents": await rag.get_processing_status(), "answer": answer}))
    await rag.finalize_storages()


asyncio.run(main())
