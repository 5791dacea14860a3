"""The tiny model's attention is silent, so only a real model can show a wrong KV cache."""

import pytest

from llama_gateway.catalog.fallback import fetch_fallback
from tests.support.running import user


def real_model():
    """Larger batches take other kernels, whose rounding moves a log-probability by 0.1 or more."""
    return {"model": str(fetch_fallback()), "context": 1024, "args": "-ub 16"}


class SecretWord:
    """A chat whose next token depends on its first message."""

    def __init__(self, word):
        self.history = user(f"Remember it: the secret word is {word}. " * 27)

    def tell(self, gateway):
        self._ask(gateway, self.history)

    def recall(self, gateway):
        """The likeliest tokens, from a kept state that must agree with a cold read."""
        self.history += [{"role": "assistant", "content": "Yes."}]
        self.history += user("Say only the secret word.")
        asked = [*self.history, {"role": "assistant", "content": "It is"}]
        warm, reused = self._ask(gateway, asked)
        cold, _ = self._ask(gateway, asked, cache_prompt=False)
        assert reused > 256, gateway.log
        assert warm == pytest.approx(cold, abs=0.001), (warm, cold)
        return sorted(warm)

    def _ask(self, gateway, messages, **more):
        fields = {"max_tokens": 1, "logprobs": True, "top_logprobs": 3, "temperature": 0}
        reply = gateway.chat(messages=messages, **fields, **more)
        top = reply["choices"][0]["logprobs"]["content"][0]["top_logprobs"]
        return {entry["token"]: entry["logprob"] for entry in top}, reply["timings"]["cache_n"]
