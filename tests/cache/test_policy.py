"""The pure decisions, at the sizes of Qwen3.6-35B-A3B."""

import random

import pytest
from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.cache import policy
from llama_gateway.cache.prefixes import Prompt
from llama_gateway.cache.states import Holdings, LiveState, State, match, matches
from llama_gateway.config.values import GIB, MIB

BYTES_PER_TOKEN = 4
SPEEDS = policy.Speeds(read=400, restore=1.5e9, save=1e9)


def state_of(prompt, turns, now=0, earlier=(), end=None):
    end = end or len(prompt.data)
    tokens = end // BYTES_PER_TOKEN
    return LiveState(
        outline=prompt.outline(tokens, end),
        points=(*earlier, prompt.point(end, tokens)),
        tokens=tokens,
        size=22 * 1024 * tokens + 63 * MIB * (1 + min(turns + 2, 32)),
        used=now,
        is_continued=turns > 1,
    )


@given(st.binary(max_size=9000), st.binary(min_size=1, max_size=300), st.integers(0, 255))
def test_shared_length_errs_low_by_less_than_a_block(common, rest, byte):
    one, other = Prompt(common + bytes([byte]) + rest), Prompt(common + bytes([byte ^ 1]) + rest)
    assert 0 <= len(common) - one.shares(other.outline(1)) < max(32, len(common) // 128 + 1)
    assert one.shares(Prompt(common).outline(1)) == len(common)


def test_best_of_many_is_found():
    chance = random.Random(1)
    common = chance.randbytes(5000)
    texts = [common + chance.randbytes(chance.randrange(300, 9000)) for _ in range(200)]
    files = [state_of(Prompt(text), 2) for text in (common, *texts)]
    for file, text in zip(files[:20], [common, *texts], strict=False):
        best = max(matches(Prompt(text + b"more"), files), key=lambda found: found.resume.tokens)
        assert best.state is file


def test_restoring_must_beat_reading():
    prompt = Prompt(random.Random(1).randbytes(120_000))
    file = match(prompt, state_of(prompt, 8))
    assert policy.best_file([file], 0, SPEEDS) == file
    assert policy.best_file([file], 29_800, SPEEDS) is None
    assert policy.best_file([file], 0, policy.Speeds().having_seen("restore", 1e7, 1)) is None


def test_second_turn_outranks_a_one_shot_until_it_has_faded():
    def worth(turns, hours):
        return policy.worth(state_of(Prompt(bytes(80_000)), turns), 400, hours * 3600)

    assert worth(20, 6) > worth(1, 0) > worth(20, 48)


class Day:
    """One slot, a RAM cache and a folder, run by the policy alone."""

    def __init__(self, ram, disk):
        self.holdings, self.files, self.disk = Holdings([None], ram), [], disk
        self.prompts, self.seen = {}, []
        self.read = self.written = self.now = 0

    def save(self, state, prompt, *, replaces=True):
        spare = [f for f in self.files if replaces and f.points[1:] and match(prompt, f).is_whole]
        ranked = [
            (f, f.size, 0 if f in spare else policy.worth(f, 400, self.now)) for f in self.files
        ]
        excess = sum(f.size for f in self.files) + state.size - self.disk
        going = policy.evictions(ranked, excess, policy.worth(state, 400, self.now))
        if going is not None:
            kept = [file for file in self.files if file not in [*going, *spare]]
            self.files = [*kept, State(**{k: getattr(state, k) for k in State.__annotations__})]
            self.written += state.size

    def save_those(self, is_wanted, states):
        for state in states:
            prompt = self.prompts[state]
            if is_wanted(state, policy.unsaved_tokens(state, prompt, self.files)):
                self.save(state, prompt)

    def request(self, data, turns):
        self.now += 60
        prompt, holdings = Prompt(data), self.holdings
        start = policy.choose_start(prompt, holdings, [0], self.files, SPEEDS, self.seen[-32:])
        if start.parked:
            holdings.forget(start.parked)
        if start.displaced:
            self.save_those(policy.is_due, [start.displaced])
            holdings.displace(0)
        if start.fork:
            self.save(state_of(prompt, 2, self.now, end=start.fork), prompt, replaces=False)
        self.read += len(data) // BYTES_PER_TOKEN - start.tokens
        earlier = [prompt.point(0, 0), *([start.resume.resume] if start.resume else [])]
        holdings.slots[0] = state = state_of(prompt, turns, self.now, earlier)
        self.prompts[state] = prompt
        self.seen.append(state)
        assert sum(file.size for file in self.files) <= self.disk

    def restart(self, *, crashes):
        is_wanted = policy.is_due if crashes else lambda *a: policy.is_worth_keeping(*a, SPEEDS)
        self.save_those(is_wanted, self.holdings.states)
        self.holdings = Holdings([None], self.holdings.ram_limit)


@pytest.mark.parametrize(("ram", "disk", "most_read"), [(8, 64, 1.15), (4, 16, 1.6)])
def test_simulated_day_reads_little_twice_and_writes_within_the_budget(ram, disk, most_read):
    chance, day = random.Random(1), Day(ram * GIB, disk * GIB)
    common = chance.randbytes(13_000 * BYTES_PER_TOKEN)
    sessions = [[common + chance.randbytes(20_000), 0] for _ in range(8)]
    ideal = (len(common) + 8 * 20_000) // BYTES_PER_TOKEN
    for step in range(80):
        session = sessions[step // 14 + chance.randrange(3)]
        for _ in range(chance.randint(1, 4)):
            more = b'"role":"assistant"' + chance.randbytes(chance.randint(500, 14_000))
            session[:] = session[0] + more, session[1] + 1
            ideal += len(more) // BYTES_PER_TOKEN
            day.request(*session)
        if step % 25 == 24:
            day.restart(crashes=step == 49)
    assert day.read / ideal < most_read
    assert day.written < 100 * GIB
