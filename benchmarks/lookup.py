"""What finding a request's state costs. Run: python -m benchmarks.lookup"""

import random
import statistics
import timeit

from benchmarks.proxy import conversation
from llama_gateway.cache import policy
from llama_gateway.cache.prefixes import Prompt
from llama_gateway.cache.states import Holdings, LiveState
from tests.support.facts import shaped, tiny_profile


def state_of(prompt):
    size = len(prompt.data)
    points = tuple(prompt.point(size * n // 24, size * n // 96) for n in range(6, 25))
    facts = {"tokens": size // 4, "size": 10**9, "used": 0, "is_continued": True}
    return LiveState(outline=prompt.outline(size // 4), points=points, **facts)


def milliseconds(work):
    return f"{1000 * statistics.median(timeit.repeat(work, number=1, repeat=50)):.2f} ms"


def main():
    chance, traits, speeds = random.Random(1), tiny_profile().traits, policy.Speeds()
    common = chance.randbytes(60_000)
    texts = [common + chance.randbytes(chance.randrange(200_000)) for _ in range(1000)]
    files = [state_of(Prompt(text)) for text in texts]
    request = shaped({"messages": conversation(500_000)})
    held = Holdings([state_of(Prompt.of(request, traits))], 0)

    def go_on():
        policy.choose_start(prompt := Prompt.of(request, traits), held, [0], files, speeds)
        prompt.outline(1)

    def look_up():
        start = policy.choose_start(
            Prompt(texts[500] + b"more"), Holdings([None], 0), [0], files, speeds
        )
        assert start.file is files[500]

    print("500 KB that continues the slot's conversation:", milliseconds(go_on))
    print("A lookup among 1,000 conversations:", milliseconds(look_up))


if __name__ == "__main__":
    main()
