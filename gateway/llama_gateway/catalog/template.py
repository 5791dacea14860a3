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


@dataclass(frozen=True)
class TemplateTraits:
    """The defaults are for a template that cannot be read, and are Qwen's demands."""

    takes_late_system: bool = False
    needs_user: bool = True
    needs_alternation: bool = False
    takes_tool_turns: bool = True
    thinking_changes_history: bool = False
    has_bare_values: bool = False
    """Whether a call's string argument is written just as a number is, with no quotes."""
    assistant_opener: str = ""
    closed_thought: str = ""
    """What follows the opener when thinking is off."""
    tags: frozenset[str] = frozenset({"<think>", "</think>", "<tool_call>"})
    """Those that it writes. Any of them may be a special token."""


def read_traits(source: str) -> TemplateTraits:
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
        has_bare_values=template.writes_alike(12, "12"),
        assistant_opener=opener,
        closed_thought=closed_thought,
        tags=frozenset(TAG.findall(source)),
    )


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
        self._template = environment.from_string(
            source, globals={"raise_exception": _refuse, "strftime_now": time.strftime}
        )

    def shows(self, *roles: str) -> bool:
        """Whether a history with these roles renders, with none of its text lost."""
        text = self._render(*roles)
        return all(f"probe{index}" in text for index in range(len(roles)))

    def history_differs(self, switch: str) -> bool:
        roles, closed = ("user", "assistant", "user"), {"add_generation_prompt": False}
        return len({self._render(*roles, **closed, **{switch: on}) for on in (True, False)}) > 1

    def writes_alike(self, *values: object) -> bool:
        """Tells whether a call renders the same with each of these as its argument."""
        texts = {self._render("user", "call", "tool", value=value) for value in values}
        return len(texts) == 1 and str(values[0]) in texts.pop()

    def answer_start(self) -> tuple[str, str]:
        question = self._render("user", add_generation_prompt=False)
        direct = self._render("user", enable_thinking=False)
        past = self._render("user", "assistant", "user")
        shared = os.path.commonprefix([direct, past])  # noqa: RUF071 - by character is meant
        if not question or not shared.startswith(question) or "probe1" not in past:
            return "", ""
        return shared[len(question) :], direct[len(shared) :]

    def _render(self, *roles: str, value: object = "value", **options: bool) -> str:
        messages = [_message(role, f"probe{index}", value) for index, role in enumerate(roles)]
        context = {"bos_token": "", "eos_token": "", "add_generation_prompt": True, **options}
        try:
            return self._template.render(messages=messages, **context)
        except Exception:  # A template is a stranger's program, and may fail in any way.
            return ""
