"""What a chat template demands of a history, found by rendering small ones."""

import json
import os
import re
import time
from dataclasses import dataclass
from typing import Any, NoReturn

from jinja2 import TemplateError
from jinja2.sandbox import SandboxedEnvironment

TAG = re.compile(r"<[|/]?\w+\|?>")
_ANY_TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]")
# Hugging Face's tags that mark the assistant's part for training. They write nothing.
_GENERATION = re.compile(r"(\{%[-+]?)\s*(end)?generation\s*([-+]?%\})")
_EMPTY_THOUGHT = re.compile(r"<(\w*think\w*)>\s*</\1>\s*$")
_EFFORT = re.compile(r"reasoning_(effort|strength)")
_EFFORTS = ("minimal", "low", "medium", "high", "xhigh", "max")


@dataclass(frozen=True)
class TemplateTraits:
    """The defaults are for a template that cannot be read, and are Qwen's demands."""

    takes_late_system: bool = False
    needs_user: bool = True
    needs_alternation: bool = False
    takes_tool_turns: bool = True
    thinking_changes_history: bool = False
    can_keep_thoughts: bool = False
    """Whether, with `preserve_thinking`, a new question leaves the calls before it as they were."""
    has_bare_values: bool = False
    """Whether a call's string argument is written just as a number is, with no quotes."""
    assistant_opener: str = ""
    closed_thought: str = ""
    """The empty thought that follows the opener when thinking is off, if there is one."""
    efforts: frozenset[str] = frozenset()
    """The values of `reasoning_effort` that it takes, if it reads that at all."""
    tags: frozenset[str] = frozenset({"<think>", "</think>", "<tool_call>"})
    """Those that it writes. Any of them may be a special token."""


def read_traits(source: str) -> TemplateTraits:
    """Returns what a chat template's source demands and writes."""
    try:
        template = _Template(source)
    except TemplateError:
        return TemplateTraits()
    if not template.shows("user"):
        return TemplateTraits()
    opener, closed_thought = template.answer_start()
    return TemplateTraits(
        # The engine folds a leading system message into the user's where there is no such role.
        takes_late_system=template.shows("system", "system", "user", "assistant", "system", "user"),
        needs_user=not template.shows("system"),
        needs_alternation=not template.shows("assistant", "assistant", "user", "user"),
        takes_tool_turns=template.shows("user", "call", "tool"),
        thinking_changes_history=template.history_differs("enable_thinking"),
        can_keep_thoughts=template.keeps_calls_before_a_question(),
        has_bare_values=template.writes_alike(12, "12"),
        assistant_opener=opener,
        closed_thought=closed_thought,
        efforts=frozenset(
            filter(template.takes_effort, _EFFORTS if _EFFORT.search(source) else ())
        ),
        tags=frozenset(TAG.findall(source)),
    )


def opening_tag(closed_thought: str) -> str:
    """Returns the tag with which a thought begins."""
    return next(iter(_ANY_TAG.findall(closed_thought)), "")


def closing_tag(closed_thought: str) -> str:
    """Returns the tag with which a thought ends."""
    return next(reversed(_ANY_TAG.findall(closed_thought)), "")


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _message(role: str, text: str, value: object) -> dict[str, Any]:
    if role == "call":
        function = {"name": text, "arguments": {"key": value}}
        call = {"id": "call00001", "type": "function", "function": function}
        return {"role": "assistant", "content": "", "tool_calls": [call]}
    link = {"tool_call_id": "call00001", "name": "lookup"} if role == "tool" else {}
    return {"role": role, "content": text, **link}


class _Template:
    def __init__(self, source: str) -> None:
        environment = SandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = lambda value, **_: json.dumps(value)
        source = _GENERATION.sub(
            lambda m: f"{m[1]} {'endif' if m[2] else 'if true'} {m[3]}", source
        )
        given = {"raise_exception": _refuse, "strftime_now": time.strftime}
        # The engine gives these to the one template that needs them.
        self._template = environment.from_string(source, given | {"functions": "", "datetime": ""})

    def shows(self, *roles: str) -> bool:
        """Whether a history with these roles renders, with none of its text lost."""
        text = self._render(*roles)
        return all(f"probe{index}" in text for index in range(len(roles)))

    def history_differs(self, switch: str) -> bool:
        roles, closed = ("user", "assistant", "user"), {"add_generation_prompt": False}
        return len({self._render(*roles, **closed, **{switch: on}) for on in (True, False)}) > 1

    def keeps_calls_before_a_question(self) -> bool:
        options = {"add_generation_prompt": False, "preserve_thinking": True, "thought": "Hm."}
        before = self._render("user", "call", "tool", **options)
        after = self._render("user", "call", "tool", "user", **options)
        return bool(before) and after.startswith(before.partition("probe2")[0])

    def writes_alike(self, *values: object) -> bool:
        """Tells whether a call renders the same with each of these as its argument."""
        texts = {self._render("user", "call", "tool", value=value) for value in values}
        return len(texts) == 1 and str(values[0]) in texts.pop()

    def takes_effort(self, level: str) -> bool:
        return bool(self._render("user", reasoning_effort=level, reasoning_strength=level))

    def answer_start(self) -> tuple[str, str]:
        """Returns the text that opens the assistant's turn, and the empty thought after it."""
        question = self._render("user", add_generation_prompt=False, enable_thinking=False)
        direct = self._render("user", enable_thinking=False)
        past = self._render("user", "assistant", "user", enable_thinking=False)
        end = len(os.path.commonprefix([direct, past]))  # noqa: RUF071 - by character is meant
        # Two different tags begin alike, and the split must fall before them.
        tags = _ANY_TAG.finditer(direct)
        end = next((tag.start() for tag in tags if tag.start() < end < tag.end()), end)
        if not question or not direct[:end].startswith(question) or "probe1" not in past:
            return "", ""
        if thought := _EMPTY_THOUGHT.search(direct, len(question)):
            end = min(end, thought.start())  # Some templates write it into past turns too.
        opener, rest = direct[len(question) : end], direct[end:]
        # A thought that the template leaves open is no way to skip thinking.
        return opener, rest if len(_ANY_TAG.findall(rest)) >= 2 else ""

    def _render(
        self, *roles: str, value: object = "value", thought: object = None, **options: object
    ) -> str:
        messages = [_message(role, f"probe{index}", value) for index, role in enumerate(roles)]
        if thought:
            messages = [
                m | {"reasoning_content": thought} if "tool_calls" in m else m for m in messages
            ]
        context = {"bos_token": "", "eos_token": "", "add_generation_prompt": True, **options}
        try:
            return self._template.render(messages=messages, **context)
        except Exception:  # A template is a stranger's program, and may fail in any way.
            return ""
