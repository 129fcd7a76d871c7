"""One run of one contender, as figures."""

from collections.abc import Callable, Sequence
from statistics import quantiles

from . import fixed_rate, wrk
from .client import final_count_checked, open_sessions
from .deployment import Deployment
from .requests import Request
from .results import NGINX_CPU, P50, P99, RATE, REDIS_CPU, REPLICA_CPU, STACK_CPU, Sample

Measure = Callable[[float], Sample]
"""Runs for about so many seconds."""
Preparation = Callable[[Deployment], Measure]
"""Does what a case needs only once for each contender."""


def cost(deployment: Deployment, work: Callable[[], tuple[int, float]]) -> tuple[int, Sample]:
    """`work` returns how many operations it did, and in how many seconds."""
    before = deployment.cpu_seconds()
    count, seconds = work()
    each = {role: (after - before[role]) / count * 1e6 for role, after in deployment.cpu_seconds().items()}
    roles = {REPLICA_CPU: each["replica"], REDIS_CPU: each["redis"], NGINX_CPU: each["nginx"]}
    return count, roles | {STACK_CPU: sum(each.values()), RATE: count / seconds}


def top_rate(deployment: Deployment, requests: Sequence[Request], connections: int = wrk.CONNECTIONS) -> Measure:
    def measure(seconds: float) -> Sample:
        with final_count_checked(deployment.port, requests[0]) as successes:
            count, sample = cost(deployment, lambda: wrk.load(deployment.port, requests, seconds, connections))
            successes.append(count)
        return sample

    return measure


def repeating(request: Request, connections: int = wrk.CONNECTIONS) -> Preparation:
    return lambda deployment: top_rate(deployment, [request], connections)


def in_sessions(request: Request) -> Preparation:
    return lambda deployment: top_rate(
        deployment, [request.legacy(session) for session in open_sessions(deployment.port, wrk.CONNECTIONS)]
    )


def latency(deployment: Deployment, request: Request, rate: float, seconds: float) -> Sample:
    with final_count_checked(deployment.port, request) as successes:
        latencies = fixed_rate.latencies(deployment.port, request, rate, seconds)
        successes.append(len(latencies))
    percentiles = quantiles(latencies, n=100, method="inclusive")
    return {P50: percentiles[49] * 1000, P99: percentiles[98] * 1000, "offered per second": rate}
