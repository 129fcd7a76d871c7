"""Which runs of numbers mean state kept per process."""

import itertools
import random

import pytest

from mcp_replicas.verify.check.counting import series_in, suspected_steps, tallies_go_on

BEFORE_PAUSE, CALLS = 13, 39


def is_flagged(values):
    before, after = values[:BEFORE_PAUSE], values[BEFORE_PAUSE:]
    return any(tallies_go_on(before, after, step) for step in suspected_steps(before))


def tallies(starts, step=1, pick=itertools.cycle):
    counts = [itertools.count(start, step) for start in starts]
    return [next(count) for count in itertools.islice(pick(counts), CALLS)]


@pytest.mark.parametrize(
    ("starts", "step"),
    [([1, 1], 1), ([1] * 3, 1), ([1] * 10, 1), ([7, 3, 900], 1), ([100, 100], -5), ([0.1, 0.1, 0.1], 0.1)],
)
def test_tallies_taken_in_turn_are_flagged(starts, step):
    assert is_flagged(tallies(starts, step))


def test_three_tallies_picked_at_random_are_nearly_always_flagged():
    chance = random.Random(0)
    runs = [tallies([1, 1, 1], pick=lambda counts: chance.choices(counts, k=CALLS)) for _ in range(200)]
    assert sum(map(is_flagged, runs)) >= 190


def test_one_count_is_not_flagged_even_with_other_callers():
    assert not is_flagged(tallies([1]))
    assert not is_flagged(list(itertools.accumulate(random.Random(0).choices([1, 1, 2, 5], k=CALLS))))


def test_constants_replica_numbers_and_counts_that_wrap_round_are_not_flagged():
    cycles = [[(call + start) % size for call in range(CALLS)] for size in range(1, 50) for start in range(size)]
    assert not any(map(is_flagged, cycles))


@pytest.mark.parametrize("sides", [2, 6, 20, 1000])
def test_dice_are_not_flagged(sides):
    chance = random.Random(0)
    assert not any(is_flagged(chance.choices(range(sides), k=CALLS)) for _ in range(100))


def test_a_clock_is_not_flagged_however_fast_it_ticks():
    moments = [call if call < BEFORE_PAUSE else call + 2 * BEFORE_PAUSE for call in range(CALLS)]
    clocks = [[(2 * moment + phase) // tick for moment in moments] for tick in range(1, 70) for phase in range(tick)]
    assert not any(map(is_flagged, clocks))


def test_numbers_are_followed_in_prose_in_json_text_and_in_the_length_of_lists():
    def result(count):
        texts = [f"Visit {count} to web-7 (3fa9)", f'{{"total": {count * 10}, "ok": true}}']
        return {"content": [{"text": text} for text in texts], "structuredContent": {"cart": ["hat"] * count}}

    assert series_in([result(1), result(2)]) == {
        "the length of structuredContent.cart": [1, 2],
        "the number of text blocks": [2, 2],
        "number 1 in content[0]": [1, 2],
        "content[1].total": [10, 20],
    }
