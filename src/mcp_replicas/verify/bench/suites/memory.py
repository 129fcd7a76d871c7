"""Growth of the replica's resident memory and of Redis's `used_memory`."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from .. import wrk
from ..bench import Bench
from ..client import open_sessions
from ..deployment import Deployment
from ..measures import Preparation
from ..requests import INITIALIZE, CheckFailed
from ..results import MEMORY, Sample
from ..sessions import leave_idle
from ..setups import OURS, pair
from ..streams import listen, open_get_streams

STREAMS = 2000
FIRST = 100  # these pay for lazy imports and for buffers, and are not counted


def run(bench: Bench) -> None:
    # Once, since a second run would reuse the memory that the first had freed.
    bench = replace(bench, runs=1, warms_up=False)
    sticky = OURS.but(name=f"{OURS.name}, sticky", profile="sticky")
    setups = pair(profile="shared")
    bench.compare("idle-session", "a legacy session, in shared; one run", [*setups, sticky], once(idle_sessions))
    bench.compare("get-stream", "a GET stream, beyond its session, in shared; one run", setups, once(get_streams))
    bench.compare("listen-stream", "a subscriptions/listen stream; one run", pair(), once(listen_streams))


def once(measure: Callable[[Deployment], Sample]) -> Preparation:
    return lambda deployment: lambda _: measure(deployment)


def growth(deployment: Deployment, add: Callable[[], int]) -> Sample:
    before = deployment.memory_bytes()
    count = add()
    each = {role: (after - before[role]) / count / 1024 for role, after in deployment.memory_bytes().items()}
    return {"replica KiB": each["replica"], "Redis KiB": each["redis"], MEMORY: sum(each.values()), "count": count}


def while_open(deployment: Deployment, open_streams: Callable[[], int]) -> Sample:
    sample = growth(deployment, open_streams)
    if deployment.open_files() < FIRST + STREAMS:
        raise CheckFailed("streams had ended before their memory was read")
    return sample


def idle_sessions(deployment: Deployment) -> Sample:
    wrk.load(deployment.port, [INITIALIZE], wrk.LAST_ANSWER_SECONDS, most=FIRST)
    return growth(deployment, partial(leave_idle, deployment, room=FIRST))


def get_streams(deployment: Deployment) -> Sample:
    sessions = open_sessions(deployment.port, FIRST + STREAMS)
    with ExitStack() as stack:
        open_get_streams(stack, deployment.port, sessions[:FIRST])
        return while_open(deployment, lambda: open_get_streams(stack, deployment.port, sessions[FIRST:]))


def listen_streams(deployment: Deployment) -> Sample:
    with ExitStack() as stack:
        listen(stack, deployment.port, FIRST)
        return while_open(deployment, lambda: len(listen(stack, deployment.port, STREAMS)))
