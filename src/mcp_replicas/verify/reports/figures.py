"""The numbers of a run: totals, latency and how both went over time."""

from collections import Counter, defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise
from math import ceil

from ..checker.history import Call

MOST_INTERVALS = 120
SHORTEST_INTERVAL = 0.25


@dataclass(frozen=True)
class Interval:
    """One step of a run's timeline.

    Its rates count the calls that ended in it. Its latency is of those that began in it, so a stall shows at its cause.
    """

    second: float
    ok_rate: float
    error_rate: float
    p50_ms: float | None
    p99_ms: float | None
    slowest_ms: float | None


class Figures:
    """The numbers of one run, which began at `origin`. Each attribute is a key of the JSON report."""

    def __init__(self, calls: Sequence[Call], origin: float) -> None:
        ok = [call for call in calls if call.outcome == "ok"]
        errors = [call for call in calls if call.outcome != "ok"]
        end = max((call.end for call in calls), default=origin)
        latencies = sorted(call.end - call.start for call in calls) or [0.0]
        successes = [origin, *sorted(call.end for call in ok), end]
        tools = Counter((call.tool, call.era) for call in ok)

        self.calls = len(calls)
        self.ok = len(ok)
        self.failed = sum(call.outcome == "failed" for call in errors)
        self.unknown = len(errors) - self.failed
        self.plain_errors = sum(not call.under_way for call in errors)
        """Failed or unknown calls whose answer had not begun."""
        self.under_way_errors = len(errors) - self.plain_errors
        self.hangs = sum(call.hung for call in errors)
        self.sessions = len({call.session for call in calls} - {""})
        self.lost_sessions = sum(call.lost_session for call in errors)
        self.seconds = end - origin
        self.rate = self.ok / self.seconds if self.seconds else 0.0
        """Successful calls a second."""
        self.p50_ms = percentile_ms(latencies, 0.5)
        self.p99_ms = percentile_ms(latencies, 0.99)
        self.slowest_ms = percentile_ms(latencies, 1)
        self.longest_stall_ms = max(later - earlier for earlier, later in pairwise(successes)) * 1000
        """The longest time in which no call succeeded."""
        self.replicas = dict(sorted(Counter(call.replica or "unnamed" for call in ok).items()))
        """Successful calls by `X-Replica`."""
        self.tools = {f"{tool}, {era}": count for (tool, era), count in sorted(tools.items())}
        """Successful calls by era and tool."""
        self.errors = dict(Counter(call.error for call in errors).most_common(10))
        """The commonest messages."""
        self.timeline = timeline(calls, origin, end) if self.seconds else []


def percentile_ms(ascending: Sequence[float], fraction: float) -> float:
    return ascending[ceil(len(ascending) * fraction) - 1] * 1000


def timeline(calls: Sequence[Call], origin: float, end: float) -> list[Interval]:
    count = max(1, min(MOST_INTERVALS, int((end - origin) / SHORTEST_INTERVAL)))
    width = (end - origin) / count * (1 + 1e-9)  # so that the last call ends inside the last interval
    latencies: defaultdict[int, list[float]] = defaultdict(list)
    ok, errors = [0] * count, [0] * count
    for call in calls:
        latencies[int((call.start - origin) / width)].append(call.end - call.start)
        counts = ok if call.outcome == "ok" else errors
        counts[int((call.end - origin) / width)] += 1
    intervals = []
    for index in range(count):
        ascending = sorted(latencies[index])
        p50, p99, slowest = (percentile_ms(ascending, part) if ascending else None for part in (0.5, 0.99, 1))
        intervals.append(Interval((index + 0.5) * width, ok[index] / width, errors[index] / width, p50, p99, slowest))
    return intervals
