"""Finds the numbers in a tool's results, and decides whether they are one count, several, or no count at all.

Counts kept per process form tallies, each of which goes up by the same step whenever its process is called:
1, 1, 2, 2 or 7, 3, 8, 4. Look-alikes fail to go on that way: a pid comes back instead of reaching new values,
a random number does not follow on from the earlier ones, and a clock jumps while nobody calls.
"""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import combinations, islice, pairwise

from ..client.answers import parse_json, texts_of
from ..client.protocol import Json

Series = Sequence[float]

FEWEST_BREAKS = 3  # a single count that wraps round or is reset also breaks off, but only once or twice
MOST_NUMBERS = 200
LARGEST = 2**53  # beyond this, floats no longer count by one
NUMBER_IN_TEXT = re.compile(r"(?<![\w.-])-?\d{1,15}(?:\.\d+)?(?![\w-])")


def series_in(results: list[Json]) -> dict[str, list[float]]:
    """For each place that holds a number in every result, those numbers in order."""
    found = [dict(islice(_numbers_in_result(result), MOST_NUMBERS)) for result in results]
    return {place: [each[place] for each in found] for place in found[0] if all(place in each for each in found)}


def _numbers_in_result(result: Json) -> Iterator[tuple[str, float]]:
    yield from _numbers(result.get("structuredContent"), "structuredContent")
    texts = texts_of(result)
    yield "the number of text blocks", len(texts)
    for index, text in enumerate(texts):
        yield from _numbers(text if (parsed := parse_json(text)) is None else parsed, f"content[{index}]")


def _numbers(value: object, place: str) -> Iterator[tuple[str, float]]:
    match value:
        case bool():
            return
        case int() | float() if abs(value) < LARGEST:
            yield place, value
        case str():
            for index, number in enumerate(NUMBER_IN_TEXT.finditer(value), start=1):
                yield f"number {index} in {place}", float(number[0])
        case list():
            yield f"the length of {place}", len(value)
            for index, item in enumerate(value):
                yield from _numbers(item, f"{place}[{index}]")
        case dict():
            for key, item in value.items():
                yield from _numbers(item, f"{place}.{key[:100]}")


def is_one_count(values: Series) -> bool:
    return _breaks(values) == 0


def suspected_steps(values: Series) -> list[float]:
    """The steps by which these numbers could be several tallies. Lenient: a suspicion only costs more calls."""
    if all(a < b for a, b in pairwise(values)) or all(a > b for a, b in pairwise(values)):
        return []
    middle = (len(values) + 1) // 2
    earlier, later = values[:middle], values[middle:]
    if _share_new(earlier, later) == 0:
        return []
    steps = {_rounded(b - a) for a, b in combinations(values, 2)} - {0}
    return [step for step in sorted(steps) if _share_following_on(earlier, later, step) >= 1 / 2]


def tallies_go_on(before_pause: Series, after_pause: Series, step: float) -> bool:
    """Whether the tallies took up where they had stopped. A process that was first reached late is allowed for."""
    if _breaks(after_pause) < FEWEST_BREAKS:
        return False
    follows_on = _share_following_on(before_pause, after_pause, step) >= 4 / 5
    return follows_on and _share_new(before_pause, after_pause) >= 1 / 3


def _breaks(values: Series) -> int:
    """How often the numbers do something other than move by their most usual step."""
    moves = Counter(_rounded(b - a) for a, b in pairwise(values) if a != b)
    return len(values) - 1 - max(moves.values(), default=0)


def _share_new(earlier: Series, later: Series) -> float:
    return sum(value not in earlier for value in later) / len(later)


def _share_following_on(earlier: Series, later: Series, step: float) -> float:
    """How many of the later numbers are the next value of a tally that began among the earlier ones."""
    tallies: Counter[float] = Counter()
    for value in earlier:
        if not _advance(tallies, value, step):
            tallies[_rounded(value)] += 1
    return sum(_advance(tallies, value, step) for value in later) / len(later)


def _advance(tallies: Counter[float], value: float, step: float) -> bool:
    previous = _rounded(value - step)
    if not tallies[previous]:
        return False
    tallies[previous] -= 1
    tallies[_rounded(value)] += 1
    return True


def _rounded(value: float) -> float:
    return round(value, 6)
