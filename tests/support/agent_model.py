"""The tiny model, made quick for agents' prompts, and scripted to call a tool that they have."""

import re
from collections import Counter
from pathlib import Path

import gguf
import numpy as np

from tests.support import tiny_models as tiny
from tests.support.slips import SLIPS

_PIECES = 3000


def _pieces(taken):
    """Common beginnings of words. Every prefix of one is a token too, so merges can build it."""
    text = "".join(
        path.read_text() for path in sorted(Path(re.__file__).parents[1].glob("[a-h]*.py"))
    )
    words = re.findall(r" ?[A-Za-z]{2,8}", text)
    counts = Counter(word[:end] for word in words for end in range(2, len(word) + 1))
    common = sorted(counts, key=lambda piece: (-counts[piece], len(piece), piece))[:_PIECES]
    return sorted((piece for piece in common if piece not in (*SLIPS.vocab, *taken)), key=len)


def write(path, call, source_path):
    """`call` is the tool's name, its parameter and the value. The source has the slips' script."""
    script = dict(zip(("get_weather", "city", "Paris"), call, strict=True))
    pieces = _pieces(call)
    known = {*tiny.BYTES, *pieces}
    pieces = [piece for piece in pieces if piece[:-1] in known]
    spelled = [piece.replace(" ", "\u0120") for piece in pieces]
    source = gguf.GGUFReader(source_path)
    writer = gguf.GGUFWriter(path, "qwen35moe")
    more = {
        "tokenizer.ggml.tokens": spelled,
        "tokenizer.ggml.token_type": [int(gguf.TokenType.NORMAL)] * len(pieces),
        "tokenizer.ggml.merges": [f"{piece[:-1]} {piece[-1]}" for piece in spelled],
    }
    narrow = {"head_count": 1, "key_length": 32, "value_length": 32}
    for name, field in source.fields.items():
        if name.startswith("GGUF.") or name in ("general.architecture", "general.file_type"):
            continue
        value = narrow.get(name.rpartition(".")[2], field.contents())
        value = [*(script.get(x, x) for x in value), *more[name]] if name in more else value
        writer.add_key_value(
            name, value, field.types[0], field.types[-1] if field.types[1:] else None
        )
    tensors = {tensor.name: np.array(tensor.data, np.float32) for tensor in source.tensors}
    for name, like in (("token_embd.weight", "~"), ("output.weight", "\xff")):
        row = tensors[name][SLIPS.token_id[like]]
        tensors[name] = np.concatenate([tensors[name], np.tile(row, (len(pieces), 1))])
    for name, rows in {"q": 64, "k": 32, "v": 32, "q_norm": 32, "k_norm": 32}.items():
        tensors[f"blk.1.attn_{name}.weight"] = tensors[f"blk.1.attn_{name}.weight"][:rows]
    tensors["blk.1.attn_output.weight"] = tiny.zeros(SLIPS.width, 32)
    tiny.save(writer, tensors)
