"""Everything but the plain counter call, each beside the tuned SDK."""

from contextlib import ExitStack
from dataclasses import replace
from functools import partial

from ..bench import Bench, deploy_all
from ..deployment import Deployment
from ..elicitation import CALLERS, eliciting
from ..measures import Measure, cost, in_sessions, repeating, top_rate
from ..requests import INITIALIZE, Request, counter, tool
from ..results import MEAN, RATE, TIME, Sample
from ..sessions import MANY, MANY_FOR_A_PEER, leave_idle
from ..setups import OURS, TUNED, pair
from ..streams import fan_out, listen
from ..wrk import CONNECTIONS

MEBIBYTE = 2**20
LISTENERS = 5000
STEPS = 10
FEW = 4  # connections, where each call is heavy
CONTENDERS = 16

NOTE = ("A note on bees",)
READ = Request("resources/read", {"uri": "notes://bees"}, NOTE)
PROMPT = Request("prompts/get", {"name": "note", "arguments": {"topic": "bees"}}, NOTE)
CLIMB = Request(
    "tools/call",
    {"name": "climb", "arguments": {"steps": STEPS}, "_meta": {"progressToken": 1}},
    (*(f'"Step {step + 1}"' for step in range(STEPS)), f'"steps":{STEPS}'),
)


def run(bench: Bench) -> None:
    bench = replace(bench, seconds=bench.seconds / 2)  # there are many
    sizes(bench)
    features(bench)
    crowds(bench)


def sizes(bench: Bench) -> None:
    for tools, connections in ((10, CONNECTIONS), (1000, FEW)):
        listing = repeating(Request("tools/list", {}, (f'"tool_{tools}"',)), connections)
        bench.compare(f"list-{tools}-tools", f"tools/list, {connections} connections", pair(tools=tools), listing)
    large_argument = tool("measure", f'"length":{MEBIBYTE}', text="x" * MEBIBYTE)
    large_result = tool("produce", 'end"', length=MEBIBYTE)
    bench.compare("large-argument", f"1 MiB of text in, {FEW} connections", pair(), repeating(large_argument, FEW))
    bench.compare("large-result", f"1 MiB of text out, {FEW} connections", pair(), repeating(large_result, FEW))


def features(bench: Bench) -> None:
    bench.compare("sync-tool", "a counter call of a plain def", pair(), repeating(counter("sync_counter")))
    bench.compare("resource", "resources/read of a template", pair(), repeating(READ))
    bench.compare("prompt", "prompts/get", pair(), repeating(PROMPT))
    bench.compare("auth", "a counter call with a static bearer token", pair(has_auth=True), repeating(counter()))
    bench.compare("handshake", "initialize and initialized, in shared", pair(profile="shared"), repeating(INITIALIZE))
    bench.compare("progress", f"a call that reports {STEPS} steps over SSE", pair(needs_sse=True), repeating(CLIMB))
    bench.compare(
        "elicitation",
        f"a legacy call with one question, {CALLERS} callers, ours on 2 replicas in shared and the peer on 1",
        [OURS.but(profile="shared", replicas=2), TUNED.but(profile="shared", needs_sse=True)],
        eliciting,
    )
    bench.compare("single-client", "counter calls, one after another", pair(), single_client)


def crowds(bench: Bench) -> None:
    bench.take_turns("fan-out", f"one change to {LISTENERS:,} listeners; CPU is per listener", listeners)
    bench.compare(
        "among-idle-sessions",
        f"a counter call in a session, among {MANY:,} (the peer: {MANY_FOR_A_PEER:,})",
        pair(profile="shared"),
        among_idle_sessions,
    )
    bench.compare(
        "store-contention",
        f"Store.update against WATCH/MULTI on one key, 3 replicas, {CONTENDERS} connections",
        pair(replicas=3),
        repeating(counter("stored_counter"), CONTENDERS),
    )


def single_client(deployment: Deployment) -> Measure:
    def measure(seconds: float) -> Sample:
        sample = top_rate(deployment, [counter()], connections=1)(seconds)
        return sample | {MEAN: 1000 / sample[RATE]}

    return measure


def listeners(stack: ExitStack) -> dict[str, Measure]:
    def prepare(deployment: Deployment) -> Measure:
        announce = partial(fan_out, deployment.port, listen(stack, deployment.port, LISTENERS))

        def measure(_: float) -> Sample:
            count, sample = cost(deployment, announce)
            return sample | {TIME: count / sample[RATE]}

        return measure

    return {name: prepare(deployment) for name, deployment in deploy_all(stack, pair()).items()}


def among_idle_sessions(deployment: Deployment) -> Measure:
    leave_idle(deployment, room=CONNECTIONS)
    return in_sessions(counter())(deployment)
