import math
from itertools import combinations

from hypothesis import given
from hypothesis import strategies as st

from llama_gateway.scheduling.capacity import Memory, fewest_to_evict, fits

SIZES = st.builds(Memory, st.sampled_from([0, 1, 2, 5, 9, math.inf]), st.integers(0, 9))
ROOM = Memory(10, 12)


@given(SIZES, st.lists(SIZES, max_size=6))
def test_makes_room_with_the_fewest_and_of_those_the_oldest(wanted, loaded):
    def suffices(leaving):
        return fits([wanted, *(size for i, size in enumerate(loaded) if i not in leaving)], ROOM)

    chosen = fewest_to_evict(wanted, loaded, ROOM)
    assert suffices(chosen)
    for count in range(len(chosen) + 1):
        for other in filter(suffices, combinations(range(len(loaded)), count)):
            assert count == len(chosen) and max(other, default=0) >= max(chosen, default=0)


def test_model_that_fits_itself_to_the_card_takes_the_card_and_spares_those_on_the_cpu():
    loaded = [Memory(1, 0), Memory(0, 3), Memory(2, 0)]
    assert fewest_to_evict(Memory(math.inf, 4), loaded, ROOM) == (0, 2)
    assert fewest_to_evict(Memory(1, 0), [Memory(0, 3), Memory(math.inf, 4)], ROOM) == (1,)
    assert fewest_to_evict(Memory(5, 0), [Memory(2, 0), Memory(2, 0), Memory(5, 0)], ROOM) == (2,)
