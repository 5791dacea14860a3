"""Finds the calls that a text ends in, while the text is still being written."""

import re

from llama_gateway.slips.written_calls import CallReader, NotCalls, WrittenCall

_CANDIDATE = re.compile(r"[<{]")
_QUOTING = re.compile(r"""(?:^(?: {4}|\t|\s*>).*|["'“‘«]\s*)$""")  # noqa: RUF001 - real quotes
_EXPLAINS = re.compile(
    r"(?i)\b(?:examples?|e\.g|for instance|such as|like (?:this|so)|looks? like|syntax|format"
    r"|template|would|could|you (?:can|should|write|use)|says|said|wrote|reads|contains|quot\w+)\b"
)
_ANNOUNCES = re.compile(r"(?i)\b(?:let me|let's|I['’]ll|I will|I(?:'m| am) going to|calling)\b")  # noqa: RUF001
_LAST_SENTENCE = re.compile(r"(?<=[.!?]) (?=[A-Z])")
_LONGEST_LINE = 400
# Beyond this many characters, a call is read again only when a piece could have ended it.
_SHORT_TEXT = 200


class TrailingCalls:
    """Lets a text through, but holds back an ending that is or may still become a row of calls.

    Text in a code fence, in quotes or after words that introduce an example never is one. Bare
    JSON must be the whole answer, or follow words that announce a call.
    """

    def __init__(self, reader: CallReader, *, is_thought: bool) -> None:
        self.held = ""
        self.calls: list[WrittenCall] | None = None
        """What the held text amounts to, if it is whole."""
        self._reader, self._is_thought = reader, is_thought
        self._line = self._line_before = ""
        self._is_fenced = False

    def add(self, piece: str) -> str:
        """Returns the text that can now be shown."""
        if not self.held:
            return self._scan(piece)
        self.held += piece
        may_have_ended = self.calls or ">" in piece or "}" in piece
        if (may_have_ended or len(self.held) < _SHORT_TEXT) and not self._holds(self.held):
            text = self.release()
            return self._pass(text[0]) + self._scan(text[1:])
        return ""

    def release(self) -> str:
        """Gives up the held text."""
        text, self.held, self.calls = self.held, "", None
        return text

    def _scan(self, text: str) -> str:
        passed = 0
        for candidate in _CANDIDATE.finditer(text):
            self._pass(text[passed : candidate.start()])
            passed = candidate.start()
            if self._may_begin_call(is_json=candidate[0] == "{") and self._holds(text[passed:]):
                self.held = text[passed:]
                return text[:passed]
        self._pass(text[passed:])
        return text

    def _holds(self, text: str) -> bool:
        try:
            self.calls = self._reader.read(text)
        except NotCalls:
            return False
        return True

    def _may_begin_call(self, *, is_json: bool) -> bool:
        line = self._line
        if self._is_fenced or line.count("`") % 2 or _QUOTING.search(line):
            return False
        lead_in = line.strip() or self._line_before
        if self._is_thought:
            # A model that was only musing would have closed its thought, and answered.
            return not is_json
        if is_json and (line.strip() or (lead_in and not _ANNOUNCES.search(lead_in))):
            return False
        return not _EXPLAINS.search(_LAST_SENTENCE.split(lead_in)[-1])

    def _pass(self, text: str) -> str:
        """Notes the lines and fences in text that goes through."""
        *ended, self._line = (self._line[-_LONGEST_LINE:] + text).split("\n")
        for line in filter(None, map(str.strip, ended)):
            self._is_fenced ^= line.startswith(("```", "~~~")) and line.count("```") < 2
            self._line_before = line
        return text
