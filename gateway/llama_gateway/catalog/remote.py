"""What a model on the hub is like, found without downloading it."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial

from llama_gateway.catalog import hub, naming
from llama_gateway.catalog.header import Header, joined, read_header_in_pieces
from llama_gateway.config.source import HubFile


def read_remote_header(repo: str, parts: Sequence[str], commit: str) -> Header:
    """Returns the header of a model on the hub, read by range requests."""
    files = [hub.locate(repo, name, commit) for name in parts]
    return joined(
        [read_header_in_pieces(f.name, f.size, partial(hub.read_range, f)) for f in files]
    )


def quants_of(source: HubFile, known: Header) -> dict[HubFile, Header]:
    """Returns a header for each quant in a repository.

    Each header is megabytes, so the `known` one is scaled to the size of each file.
    """
    names, commit = hub.listing(source)
    offered = naming.whole_files(names)

    def scaled(parts: list[str]) -> Header:
        size = sum(hub.locate(source.repo, name, commit).size for name in parts)
        factor = size / max(sum(known.tensor_bytes.values()), 1)
        return replace(
            known, tensor_bytes={k: int(v * factor) for k, v in known.tensor_bytes.items()}
        )

    def shortest_name(parts: list[str]) -> HubFile:
        by_quant = replace(source, quant=naming.quant_of(parts[0]))
        is_right = by_quant.quant and naming.choose_files(by_quant, names) == parts
        return by_quant if is_right else replace(source, file=parts[0])

    with ThreadPoolExecutor(8) as threads:
        return dict(zip(map(shortest_name, offered), threads.map(scaled, offered), strict=True))
