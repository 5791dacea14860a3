"""Any history that OpenAI's API accepts, with a distinct word in each place that holds text."""

import json
import re
from itertools import count

from hypothesis import strategies as st

STRICT_TEMPLATE = """
{%- set start = 1 if messages[0].role == 'system' else 0 -%}
{%- for message in messages -%}
  {%- set expected = ['user', 'assistant'][(loop.index0 - start) % 2] -%}
  {%- if loop.index0 >= start and message.role != expected -%}
    {{- raise_exception('Roles must alternate.') -}}
  {%- endif -%}
  {{- '<|im_start|>' ~ message.role ~ '\\n' ~ message.content ~ '<|im_end|>\\n' -}}
{%- endfor -%}
{%- if add_generation_prompt -%}{{- '<|im_start|>assistant\\n\\n' -}}{%- endif -%}
"""


def words_in(value):
    return sorted(re.findall(r"word\d+", json.dumps(value)))


@st.composite
def histories(draw):
    words = (f"word{number}" for number in count())

    def content():
        parts = [{"type": "text", "text": next(words)} for _ in range(2)]
        return draw(st.sampled_from([next(words), parts, ""]))

    def message(role):
        if role != "call":
            return {"role": role, "content": content()} | (
                {"tool_call_id": "1"} if role == "tool" else {}
            )
        word = next(words)
        arguments = draw(st.sampled_from([f'{{"key": "{word}"}}', f'{{"{word}', f'["{word}"]', ""]))
        call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": arguments}}
        return {
            "role": "assistant",
            "content": draw(st.sampled_from([None, next(words)])),
            "tool_calls": [call],
        }

    roles = st.sampled_from(
        ["system", "developer", "user", "assistant", "call", "tool", "function"]
    )
    return [message(role) for role in draw(st.lists(roles, min_size=1, max_size=6))]
