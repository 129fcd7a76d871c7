"""Tell one count, several interleaved counts, and numbers that count nothing apart. Pure functions of the numbers.

Counts kept per process form tallies, each of which goes up by the same step whenever its process is called:
1, 1, 2, 2 or 7, 3, 8, 4. Look-alikes fail to go on that way: a pid comes back instead of reaching new values,
a random number does not follow on from the earlier ones, and a clock jumps while nobody calls.
"""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations, pairwise

Series = Sequence[float]

FEWEST_BREAKS = 3  # a single count that wraps round or is reset also breaks off, but only once or twice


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
