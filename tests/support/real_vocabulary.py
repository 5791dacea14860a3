"""A scripted model with Qwen's real vocabulary and a real template, from llama.cpp's source.

Its tokens merge as real ones do, so it shows where a prefill differs from what was written.
"""

import re

import gguf

from tests.support import tiny_models as tiny
from tests.support.tiny_models import ANSWER_START, EOS, THINK_START

VOCABULARY = "ggml-vocab-qwen35.gguf"
TEMPLATES = {"qwen": "Qwen3.5-4B.jinja", "gemma": "google-gemma-4-31B-it.jinja"}
_CONTROL = ["<|turn>", "<turn|>", "<|think|>"]
_USER_DEFINED = ["<think>", "</think>", "<tool_call>", "</tool_call>", "<|channel>", "<channel|>"]
_USER_DEFINED += ["thought\n", "[blank]", "[quote]", "[dies]", "[gemma]", "[call]"]
CALL = [
    "\n<function=edit>\n<parameter=all>\ntrue\n</parameter>\n",
    "<parameter=wait>\n1.50\n</parameter>\n",
    '<parameter=lines>\n[{"b":1,"a":2}]\n</parameter>\n</function>\n',
]


def _script(vocab):
    words = [word for word in vocab[2000:] if re.fullmatch(" [a-z]{7}", word)][:80]
    chains = [
        [THINK_START, "Fine", ".\n", "</think>", ANSWER_START, "Answer", " tick", " clock"],
        [" clock", " tick"],
        ["Blank", ".\n\n", "</think>"],
        ["Quote", " </", "think", ">", " secret", " plan", " secret"],
        ["Dead", *words, ".", EOS],
        ["<tool_call>", *CALL, "</tool_call>", EOS],
        ["<|channel>", "thought\n", "Gem", "!\n", "<channel|>", "Answer"],
    ]
    starts = {"[blank]": "Blank", "[quote]": "Quote", "[dies]": "Dead", "[gemma]": "<|channel>"}
    cues = {cue: [(THINK_START, start)] for cue, start in starts.items()}
    cues["[call]"] = [(ANSWER_START, "<tool_call>")]
    return tiny.Script(chains, cues, {}, vocab)


def write(path, source_files, template):
    fields = gguf.GGUFReader(source_files / VOCABULARY).fields
    tokens, types, merges = (
        fields[f"tokenizer.ggml.{key}"].contents() for key in ("tokens", "token_type", "merges")
    )
    spare = (i for i, token in enumerate(tokens) if token.startswith("[PAD"))
    for token in (token for token in (*_CONTROL, *_USER_DEFINED, *CALL) if token not in tokens):
        tokens[place := next(spare)] = token
        types[place] = gguf.TokenType.CONTROL if token in _CONTROL else gguf.TokenType.USER_DEFINED
    plain = {ord(spelled): byte for byte, spelled in tiny.SPELLING.items()}
    script = _script([token.translate(plain) for token in tokens])

    def add_tokenizer(script, writer):
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("qwen35")
        writer.add_token_list(tokens)
        writer.add_token_types(list(map(int, types)))
        writer.add_token_merges(merges)
        writer.add_bos_token_id(script.token_id["<|endoftext|>"])
        writer.add_eos_token_id(script.token_id[EOS])
        writer.add_add_bos_token(False)
        writer.add_chat_template((source_files / TEMPLATES[template]).read_text())

    tiny.write_model(path, mtp=False, script=script, add_tokenizer=add_tokenizer)
