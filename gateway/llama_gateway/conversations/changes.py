"""Puts into words, for the model, how a text or a tool differs from the version that it has read.

"A steady prompt" in docs/performance.md has the trial that chose the wording.
"""

import difflib
import re
from collections.abc import Container, Iterable

import orjson

from llama_gateway.conversations.memory import REMINDER
from llama_gateway.dialects.wire import Json

_REMINDER_TAGS = re.compile(r"</?system-reminder>")
_LONGEST_QUOTE = 120
_MOST_QUOTED_LINES = 12
# Comparing takes quadratic time at worst, and so many differing lines are no small change anyway.
_MOST_COMPARED_LINES = 600


def note_text(changes: Iterable[str]) -> str:
    """Returns the note that tells these changes, each once. It is empty if none has words."""
    said = dict.fromkeys(filter(None, changes))
    return "\n".join(["[System message]", *said]) if said else ""


def in_reminders(read: str, wanted: str, newest: str) -> str:
    """Describes how the reminders in a message differ, given the user's `newest` message.

    Agents move a reminder along to the newest message. It still applies then, and needs no words.
    """
    old, new = (_REMINDER_TAGS.sub("\n", text) for text in (read, wanted))
    moved = _lines(_REMINDER_TAGS.sub("\n", "\n".join(REMINDER.findall(newest))))
    return in_text("A reminder in an earlier message", old, new, still_true=set(moved))


def in_text(what: str, read: str, wanted: str, still_true: Container[str] = ()) -> str:
    """Describes the lines that differ, but for removed ones that are `still_true`. May be empty."""
    gone, added = _differing_lines(_lines(read), _lines(wanted))
    gone = [line for line in gone if line not in still_true]
    if not (gone or added):
        return ""
    if sorted(gone) == sorted(added):
        gone = []
    said = [f"{what} has changed."]
    if gone:
        said += ["These lines no longer apply:", *_quoted(gone)]
    if added:
        said += ["These lines apply from now on:", *added]
    return "\n".join(said)


def in_tool(read: Json | None, wanted: Json | None) -> str:
    """Describes how a function has changed. Either version may be missing."""
    if read == wanted:
        return ""
    if not wanted:
        assert read
        return f"The function {read['name']} is not available now. Do not call it."
    if read and read["parameters"] == wanted["parameters"]:
        what = f"The description of the function {read['name']}"
        return in_text(what, read["description"], wanted["description"])
    opening = (
        "This definition replaces the earlier one" if read else "This function can now be called"
    )
    return f"{opening}:\n{orjson.dumps(wanted).decode()}"


def undone(subject: str) -> str:
    """Says that an earlier note on a subject no longer holds."""
    if subject == "calls":
        return "Functions can be called again."
    kind, _, name = subject.partition(" ")
    what = {"system": "The system message", "tool": f"The function {name}"}.get(
        kind, "The reminder"
    )
    return f"{what} is again as it was first given. Ignore the earlier note on it."


def _lines(text: str) -> list[str]:
    return [line.strip() for line in text.splitlines() if line.strip()]


def _differing_lines(old: list[str], new: list[str]) -> tuple[list[str], list[str]]:
    while old and new and old[-1] == new[-1]:
        old.pop(), new.pop()
    same = next((n for n, (a, b) in enumerate(zip(old, new, strict=False)) if a != b), None)
    start = min(len(old), len(new)) if same is None else same
    old, new = old[start:], new[start:]
    if max(len(old), len(new)) > _MOST_COMPARED_LINES:
        return old, new
    gone, added = [], []
    for kind, a, b, c, d in difflib.SequenceMatcher(None, old, new).get_opcodes():
        if kind != "equal":
            gone += old[a:b]
            added += new[c:d]
    return gone, added


def _quoted(lines: list[str]) -> list[str]:
    """Shortens what the model has read already. A long row is known by its two ends."""
    short = [line if len(line) <= _LONGEST_QUOTE else f"{line[:_LONGEST_QUOTE]}…" for line in lines]
    half = _MOST_QUOTED_LINES // 2
    is_short = len(short) <= _MOST_QUOTED_LINES
    return short if is_short else [*short[:half], "(and every line up to)", *short[-half:]]
