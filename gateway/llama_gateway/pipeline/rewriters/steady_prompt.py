"""Keeps the text that the model has read when a small part of it changes, and tells it the change.

That is done for the system message, the tools, and the reminders that agents put into earlier user
messages. Each change is described against the version that was read, so a rewind loses none.
"""

import orjson

from llama_gateway.conversations import changes
from llama_gateway.conversations.memory import Note, text_in
from llama_gateway.conversations.sketches import first_difference
from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.rewriters.working_prompt import FEWEST_SPARED_TOKENS, WorkingPrompt

# A change is small if its note is no more than this share of what would be read again, and if no
# more than this share of the system text is gone or new.
_MOST_NOTE_SHARE, _MOST_SYSTEM_SHARE = 1 / 8, 1 / 3
_MOST_NOTES = 24
_SIDE_INSTRUCTIONS = "For this request, these instructions take the place of the system message:"


def keep_steady(working: WorkingPrompt, *, may_change_system: bool, is_side_request: bool) -> None:
    """Puts the text that was read back into the prompt, with a note, where that pays.

    `is_side_request` lets a wholly different system message become a note too.
    """
    memory = working.memory
    notes = [note for note in memory.notes if note.message < working.shared]
    told = {subject: text for note in notes for subject, text in note.changes.items()}
    head = _changes_in_head(working, may_change_system, is_side_request)
    asking = [n for n, message in enumerate(working.messages) if message["role"] != "assistant"]
    if head is None or len(notes) >= _MOST_NOTES or not asking:
        return
    if "calls" in head:  # What was told of single tools is not undone by that.
        head = {
            subject: text for subject, text in told.items() if subject.startswith("tool")
        } | head
    news = _untold(head, {s: text for s, text in told.items() if not s.startswith("message")})
    # After a rewind or a compaction, the cache has only the text that these notes amended.
    is_known = news.items() <= {item for note in memory.notes for item in note.changes.items()}
    spared = 0 if is_known else _bytes_spared_in_head(working)
    if not (is_known or _is_worth_a_note(working, news, spared, is_side_request)):
        return
    working.system, working.tools = memory.system, memory.tools
    news |= _keep_reminders(working, told)
    working.notes = [*notes, Note(message=asking[-1], changes=news)] if news else notes
    if working.notes:
        reason = "The model keeps the text that it has read, and is told of changes in a note."
        working.adjustments["steady-prompt"] = reason


def with_notes(working: WorkingPrompt) -> list[Json]:
    """Returns the messages with their notes. A model answers what comes last, so notes lead."""
    messages = list(working.messages)
    for note in working.notes:
        message, text = messages[note.message], changes.note_text(note.changes.values())
        if not text:
            continue
        if isinstance(content := message["content"], str):
            content = f"{text}\n\n{content}"
        else:
            content = [{"type": "text", "text": f"{text}\n"}, *content]
        messages[note.message] = message | {"content": content}
    return messages


def _changes_in_head(
    working: WorkingPrompt, may_change_system: bool, is_side_request: bool
) -> dict[str, str] | None:
    """Describes how the system message and the tools differ. None if that cannot be done."""
    memory, found = working.memory, {}
    read, wanted = (text_in(m["content"]) if m else "" for m in (memory.system, working.system))
    if read != wanted:
        found["system"] = changes.in_text("The system message", read, wanted)
        both = set(read.splitlines()) ^ set(wanted.splitlines())
        is_small = sum(map(len, both)) <= _MOST_SYSTEM_SHARE * min(len(read), len(wanted))
        if not (is_small and may_change_system and found["system"]):
            if not is_side_request:
                return None
            found["system"] = f"{_SIDE_INSTRUCTIONS}\n{wanted}"
    old, new = (
        {t["function"]["name"]: t["function"] for t in ts} for ts in (memory.tools, working.tools)
    )
    if new and not old:  # The model has not been shown how to write a call.
        return None
    if old and not new:
        return found | {"calls": "No function is available now. Do not call any."}
    found |= {f"tool {name}": changes.in_tool(old.get(name), new.get(name)) for name in old | new}
    return {subject: text for subject, text in found.items() if text}


def _untold(current: dict[str, str], told: dict[str, str]) -> dict[str, str]:
    """Returns what the model must still be told, which includes that a change has been undone."""
    current = {
        subject: text and changes.undone(subject) for subject, text in told.items()
    } | current
    return {subject: text for subject, text in current.items() if told.get(subject) != text}


def _bytes_spared_in_head(working: WorkingPrompt) -> int:
    """Returns the known bytes that follow the first difference. Tools come before the system's."""
    memory = working.memory
    read, wanted = (
        orjson.dumps([one.tools, one.system], option=orjson.OPT_SORT_KEYS)
        for one in (memory, working)
    )
    after = len(wanted) - first_difference(read, wanted)
    is_other_system = not memory.system or not working.system
    return (0 if is_other_system and not working.tools else after) + working.shared_bytes_from(0)


def _is_worth_a_note(
    working: WorkingPrompt, news: dict[str, str], spared_bytes: int, is_side_request: bool
) -> bool:
    size = sum(map(len, news.values()))
    if is_side_request:  # Its instructions must be read either way, so only the history counts.
        spared_bytes = working.shared_bytes_from(0)
    is_small = size <= spared_bytes * (1 if is_side_request else _MOST_NOTE_SHARE)
    return is_small and working.tokens_in(spared_bytes) >= FEWEST_SPARED_TOKENS


def _keep_reminders(working: WorkingPrompt, told: dict[str, str]) -> dict[str, str]:
    """Puts back the messages whose reminders have changed, and returns what is to be told."""
    news: dict[str, str] = {}
    questions = [message for message in working.messages if message["role"] == "user"]
    newest = text_in(questions[-1]["content"]) if questions else ""
    for index, read in sorted(working.memory.reminded.items()):
        if index >= working.shared:
            break
        subject = f"message {index}"
        old, new = text_in(read["content"]), text_in(working.messages[index]["content"])
        is_changed = old.split() != new.split()
        change = {subject: changes.in_reminders(old, new, newest)} if is_changed else {}
        untold = _untold(change, {subject: told[subject]} if subject in told else {})
        if untold and not _is_worth_a_note(
            working, untold, working.shared_bytes_from(index), False
        ):
            break  # From here on, all is read again.
        working.messages[index] = read
        news |= untold
    return news
