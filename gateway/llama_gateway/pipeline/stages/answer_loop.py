"""The `answer-loop` rescue: an answer or a call that never ends is cut, as by a token limit."""

from collections import Counter

from llama_gateway.config.settings import Rescue
from llama_gateway.dialects.wire import Json
from llama_gateway.pipeline.stages.base import Event, ReplyContext, Stop, piece_of
from llama_gateway.slips.loops import AnswerLoops

# Of 3,103 recorded agent runs, one has a turn with 481 equal calls, and no other more than 20.
MOST_EQUAL_CALLS = 32


class AnswerLoop:
    """Ends a reply whose answer or calls have repeated themselves far beyond any use."""

    def __init__(self, context: ReplyContext) -> None:
        self._record = context.record
        self._text, self._arguments = AnswerLoops(), AnswerLoops(is_json=True)
        self._call: list[str] = []
        """The name and the arguments so far of the call that is being written."""
        self._calls: Counter[int] = Counter()

    def feed(self, choice: Json) -> tuple[Event, ...]:
        delta = choice["delta"]
        goes_round = bool(piece := delta.get("content")) and self._text.add(piece)
        for call in delta.get("tool_calls") or ():
            goes_round |= self._add_to_call(call.get("function", {}))
        if not goes_round or choice.get("finish_reason"):
            return (choice,)
        self._record.note_rescue(Rescue.ANSWER_LOOP)
        # The piece is left out: it could close a call's arguments, or open one more call.
        return piece_of(choice, "length"), Stop()

    def _add_to_call(self, function: Json) -> bool:
        """Tells whether this call, or the row of calls before it, goes round."""
        if name := function.get("name"):
            self._calls[last := hash("".join(self._call))] += 1
            if self._calls[last] >= MOST_EQUAL_CALLS:
                return True
            self._call, self._arguments = [name], AnswerLoops(is_json=True)
        self._call.append(piece := function.get("arguments") or "")
        return self._arguments.add(piece)
