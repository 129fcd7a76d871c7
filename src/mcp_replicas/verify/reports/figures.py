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


@dataclass(frozen=True)
class Figures:
    """The numbers of one run, as its JSON report has them."""

    calls: int
    ok: int
    failed: int
    unknown: int
    plain_errors: int
    """Failed or unknown calls whose answer had not begun."""
    under_way_errors: int
    hangs: int
    sessions: int
    lost_sessions: int
    seconds: float
    rate: float
    """Successful calls a second."""
    p50_ms: float
    p99_ms: float
    slowest_ms: float
    longest_stall_ms: float
    """The longest time in which no call succeeded."""
    replicas: dict[str, int]
    """Successful calls by `X-Replica`."""
    tools: dict[str, int]
    """Successful calls by era and tool."""
    errors: dict[str, int]
    """The commonest messages."""
    timeline: list[Interval]


def measure(calls: Sequence[Call], origin: float) -> Figures:
    ok = [call for call in calls if call.outcome == "ok"]
    errors = [call for call in calls if call.outcome != "ok"]
    failed = sum(call.outcome == "failed" for call in errors)
    under_way = sum(call.under_way for call in errors)
    end = max((call.end for call in calls), default=origin)
    latencies = sorted(call.end - call.start for call in calls) or [0.0]
    successes = [origin, *sorted(call.end for call in ok), end]
    tools = Counter((call.tool, call.era) for call in ok)
    return Figures(
        calls=len(calls),
        ok=len(ok),
        failed=failed,
        unknown=len(errors) - failed,
        plain_errors=len(errors) - under_way,
        under_way_errors=under_way,
        hangs=sum(call.hung for call in errors),
        sessions=len({call.session for call in calls} - {""}),
        lost_sessions=sum(call.lost_session for call in errors),
        seconds=end - origin,
        rate=len(ok) / (end - origin) if end > origin else 0.0,
        p50_ms=percentile_ms(latencies, 0.5),
        p99_ms=percentile_ms(latencies, 0.99),
        slowest_ms=percentile_ms(latencies, 1),
        longest_stall_ms=max(later - earlier for earlier, later in pairwise(successes)) * 1000,
        replicas=dict(sorted(Counter(call.replica or "unnamed" for call in ok).items())),
        tools={f"{tool}, {era}": count for (tool, era), count in sorted(tools.items())},
        errors=dict(Counter(call.error for call in errors).most_common(10)),
        timeline=timeline(calls, origin, end) if end > origin else [],
    )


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
