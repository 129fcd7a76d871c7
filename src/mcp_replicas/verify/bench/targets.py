"""The targets, and whether the results meet them."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .results import MEAN, MEMORY, P99, RATE, REPLICA_CPU, TIME, Result
from .setups import OURS, TUNED


class Verdict(NamedTuple):
    case: str
    figure: str
    measured: float
    reach: float
    is_ratio: bool
    is_met: bool


# How many times better than the tuned SDK.
RATIOS = {
    ("modern", REPLICA_CPU): 3,
    ("legacy-stateless", REPLICA_CPU): 5,
    ("legacy-session", REPLICA_CPU): 2.5,
    ("claimed", REPLICA_CPU): 1.5,
    ("modern", RATE): 2,
    ("three-replicas", RATE): 2,
    ("fixed-rate", P99): 1,
}
CEILINGS = {
    ("idle-session", MEMORY): 2,
    ("get-stream", MEMORY): 25,
    ("listen-stream", MEMORY): 25,
    ("warm-start", TIME): 5,
    ("help", TIME): 0.3,
    ("checker", TIME): 10,
}


def advantage(result: Result, figure: str) -> float:
    ours, peer = result.median(OURS.name, figure), result.median(TUNED.name, figure)
    better, worse = (ours, peer) if figure == RATE else (peer, ours)
    return better / worse if worse else math.nan  # a run too short for the kernel's CPU clock


def judge(results: Sequence[Result]) -> Iterator[Verdict]:
    for result in results:
        ratios = {figure: reach for (case, figure), reach in RATIOS.items() if case == result.case}
        for figure in result.runs.get(OURS.name, ()):
            # No wide case may be slower than the peer.
            if reach := ratios.get(figure, result.suite == "wide" and figure in (REPLICA_CPU, MEAN, TIME)):
                ratio = advantage(result, figure)
                yield Verdict(result.case, figure, ratio, float(reach), True, ratio >= reach)
            if ceiling := CEILINGS.get((result.case, figure)):
                value = result.median(OURS.name, figure)
                yield Verdict(result.case, figure, value, ceiling, False, value <= ceiling)
