"""The counter call, in each protocol era."""

from contextlib import ExitStack
from functools import partial

from ..bench import WARM_UP_SECONDS, Bench, deploy_all
from ..measures import Measure, in_sessions, latency, repeating, top_rate
from ..requests import counter
from ..results import RATE
from ..setups import DEFAULTS, FASTMCP, FLOOR, OURS, TUNED, TUNED_GC, pair

SERVERS = (OURS, TUNED, TUNED_GC, DEFAULTS, FASTMCP)


def run(bench: Bench) -> None:
    bench.compare("modern", "a counter call on protocol 2026-07-28", [*SERVERS, FLOOR], repeating(counter()))
    bench.compare("legacy-stateless", "the same on 2025-11-25, with no session", SERVERS, repeating(counter().legacy()))
    bench.compare(
        "legacy-session",
        "the same in sessions, ours in Redis (shared) and the peers' in memory",
        [setup.but(profile="shared") for setup in SERVERS],
        in_sessions(counter()),
    )
    bench.compare(
        "claimed", "a modern call of a tool that is not replayable", pair(), repeating(counter("claimed_counter"))
    )
    bench.compare("three-replicas", "a modern call, on 3 replicas", pair(replicas=3), repeating(counter()))
    bench.take_turns(
        "fixed-rate",
        "modern calls at half the tuned SDK's top rate, each timed from when it was due",
        partial(at_half_the_peers_rate, bench.seconds),
    )


def at_half_the_peers_rate(seconds: float, stack: ExitStack) -> dict[str, Measure]:
    deployments = deploy_all(stack, pair())
    for deployment in deployments.values():
        top_rate(deployment, [counter()])(min(seconds, WARM_UP_SECONDS))
    rate = top_rate(deployments[TUNED.name], [counter()])(seconds)[RATE] / 2
    return {name: partial(latency, deployment, counter(), rate) for name, deployment in deployments.items()}
