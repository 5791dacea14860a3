"""Notices an agent that keeps making the same call and getting the same result.

It is only reported. In recorded runs, about one such agent in three went on to finish its task.
"""

import logging
import re
import time
from typing import NamedTuple

import orjson

from llama_gateway.conversations.sketches import safe_name, shown_text
from llama_gateway.dialects.wire import Json
from llama_gateway.shaping.shaped import Shaped
from llama_gateway.telemetry.records import RequestRecord

# "Rescues" in docs/performance.md has what these two find in recorded runs.
FEWEST_REPEATS, LAST_CALLS = 8, 20
_SHOWN_SECONDS = 600
_MOST_SHOWN = 20
_COMPARED_CHARACTERS = 2000
# Ids, clock times, dates and durations differ between results that say the same.
_INCIDENTAL = re.compile(
    r"\b[\da-f]{6,}\b|\b[\da-f]{4}(?=-)|\d+(?:[:-]\d\d)+(?:\.\d+)?|\b[\d.]+ ?(?:ms|s|seconds)\b"
)
log = logging.getLogger(__name__)


class _Report(NamedTuple):
    time: float
    facts: Json


class RepeatedCalls:
    """The conversations whose last request showed such a repetition."""

    def __init__(self) -> None:
        self._reports: dict[str, _Report] = {}

    def current(self) -> list[Json]:
        oldest = time.time() - _SHOWN_SECONDS
        return [report.facts for report in self._reports.values() if report.time >= oldest]

    def check(self, record: RequestRecord, shaped: Shaped) -> None:
        """Looks at a finished request whose conversation is known, and fills in its record."""
        if not (conversation := record.conversation):
            return
        was_reported = self._reports.pop(conversation, None)
        if shaped.prompt.count(b'"role":"tool"') < FEWEST_REPEATS:
            return
        tool, count = _repeats_of_last_call(orjson.loads(shaped.prompt))
        if count < FEWEST_REPEATS:
            return
        record.repeated_call = {"tool": safe_name(tool), "count": count}
        message = (
            f"{record.client} {conversation[:4]} has called {safe_name(tool)} {count} times with "
            "the same arguments and the same result. It may be stuck: look at its session."
        )
        facts = {"client": record.client, "conversation": conversation, "message": message}
        self._reports[conversation] = _Report(time.time(), facts | record.repeated_call)
        if len(self._reports) > _MOST_SHOWN:
            del self._reports[next(iter(self._reports))]
        if not was_reported:
            log.warning("%s", message)


def _repeats_of_last_call(messages: list[Json]) -> tuple[str, int]:
    """Returns the tool that was last called, and how many of the last calls were just like that."""
    steps: list[tuple[str, str, str]] = []
    results: list[Json] = []
    for message in reversed(messages):
        if message["role"] == "tool":
            results.insert(0, message)
        elif message["role"] == "assistant":
            if len(steps) >= LAST_CALLS or not (calls := message.get("tool_calls")):
                break  # An answer in words ends the agent's run.
            by_id = {result.get("tool_call_id"): result for result in results}
            for call, in_order in reversed(list(zip(calls, results, strict=False))):
                text = shown_text(by_id.get(call.get("id"), in_order))[-_COMPARED_CHARACTERS:]
                function = call["function"]
                steps.append((function["name"], function["arguments"], text))
            results = []
    alike = [step[2] for step in steps[:LAST_CALLS] if step[:2] == steps[0][:2]]
    if len(alike) < FEWEST_REPEATS:
        return "", 0
    masked = [_INCIDENTAL.sub("", text) for text in alike]
    return steps[0][0], masked.count(masked[0])
