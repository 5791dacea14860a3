"""Joins the children's metrics into one page.

It works on lines, because prometheus-client's parser renames counters that lack `_total`.
"""

import re
from collections.abc import Mapping

_COMMENT = re.compile(r"# (HELP|TYPE) (\S+)")
_SAMPLE = re.compile(r"([A-Za-z_:][\w:]*)(?:\{(.*)\})? (.+)")


def prompt_tokens_in(page: str) -> int:
    """Returns the prompt tokens that an engine has read, from its own /metrics."""
    found = re.search(r"^llamacpp:prompt_tokens_total (\S+)", page, re.MULTILINE)
    return int(float(found[1])) if found else 0


def label_and_join(pages: Mapping[str, str]) -> bytes:
    """Returns the engines' metrics as one page, each series with its model's label.

    `pages` holds each child's /metrics by its model's name.
    """
    comments: dict[str, dict[str, str]] = {}
    samples: dict[str, list[str]] = {}
    for model, page in pages.items():
        escaped = model.replace("\\", r"\\").replace('"', r"\"").replace("\n", r"\n")
        family = ""
        for line in page.splitlines():
            if comment := _COMMENT.match(line):
                family = comment[2]
                comments.setdefault(family, {}).setdefault(comment[1], line)
            elif sample := _SAMPLE.fullmatch(line):
                labels = ",".join(filter(None, [f'model="{escaped}"', sample[2]]))
                samples.setdefault(family, []).append(f"{sample[1]}{{{labels}}} {sample[3]}")
    lines = [
        line for name, rows in samples.items() for line in (*comments.get(name, {}).values(), *rows)
    ]
    return "".join(f"{line}\n" for line in lines).encode()
