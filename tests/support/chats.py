"""Conversations whose answer shows whose state the engine really has."""

import random

from tests.support.running import GREETING, user

ANSWERS = {"[loop]": "tick tock " * 4, "[approve]": "APPROVE", "[hello]": GREETING}


def filler(seed, size):
    return "".join(random.Random(str(seed)).choices("bcdfgjkqvxzBCDFGJKQVXZ0123456789", k=size))


class Chat:
    """Its cue stands once, at its start, so only the right state gives the right answer."""

    def __init__(self, name, cue="[approve]", size=1500, system="", **fields):
        self.name, self.answer, self.fields = name, ANSWERS[cue], {"max_tokens": 8} | fields
        self.history = [{"role": "system", "content": system}] if system else []
        self._next = cue + filler(name, size)

    def turn(self, server, size=20, **more):
        """The tokens that were read."""
        asked = [*self.history, *user(self._next or filler((self.name, len(self.history)), size))]
        reply = server.chat(messages=asked, **self.fields | more)
        message = reply["choices"][0]["message"]
        assert message["content"] == self.answer, (self.name, message, reply["timings"])
        self.history, self._next, self.timings = [*asked, message], None, reply["timings"]
        return reply["timings"]["prompt_n"]
