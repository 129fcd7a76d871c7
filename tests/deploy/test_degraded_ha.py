"""With HA=1, the commands tell the truth about a Redis node that is out, and keep the stack serving."""

import re
import signal
import sys

import pytest

from mcp_replicas.deploy import high_availability
from tests.support.caller import Caller
from tests.support.processes import eventually, variables
from tests.support.stack import RunningStack, running_stack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

IMPATIENT = (
    "import runpy; from mcp_replicas.deploy import high_availability; high_availability.START_SECONDS = 5; "
    "runpy.run_module('mcp_replicas', run_name='__main__')"
)


@pytest.fixture(scope="module")
def ha(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("ha"), replicas=1, ha=True, workers=1, redis_timeout=25) as stack:
        yield stack


def a_follower(stack):
    runtime = stack.inner.runtime
    high_availability.wait_until_protected(runtime)
    primary = high_availability.primary(runtime)
    return next(node for node in stack.inner.of("redis") if node.name != primary.name)


def problems(stack):
    return {row["name"]: row["problem"] for row in stack.status()["processes"] if not row["healthy"]}


@pytest.mark.parametrize("change", [[], ["--no-ha"]])
def test_up_is_refused_before_anything_stops_while_a_node_is_out(ha, change):
    node, replicas = a_follower(ha), ha.inner.of("replica")
    ha.inner.runtime.signal(node, signal.SIGSTOP)
    try:
        impatient = RunningStack(ha.folder, command=(sys.executable, "-c", IMPATIENT))
        refusal = impatient.cli("up", *change, env=variables(grace=7), check=False)
        assert ha.inner.of("replica") == replicas
        assert refusal.returncode == 1 and f"{node.name}: no answer" in refusal.stderr
        assert Caller(ha.url).value("counter")["count"]
    finally:
        ha.inner.runtime.signal(node, signal.SIGCONT)


def test_status_shows_a_closed_node_and_what_it_waits_for(ha):
    node, runtime, sentinels = a_follower(ha), ha.inner.runtime, ha.inner.of("sentinel")
    runtime.remove(sentinels)
    try:
        runtime.signal(node, signal.SIGKILL)
        eventually(lambda: "waits for at least two Sentinels" in problems(ha).get(node.name, ""), 30)
    finally:
        runtime.start_redis([sentinel.name for sentinel in sentinels])
    eventually(lambda: not problems(ha), 60)


def test_a_node_whose_start_script_lacks_the_other_nodes_rejoins_after_a_rollout(ha):
    """Release 0.1.0 wrote such scripts, and they run the services/redis.sh of today when a node restarts."""
    node = a_follower(ha)
    script = ha.folder / f".mcp-replicas/programs/{node.name}.sh"
    script.write_text(re.sub(r"export (NODES|SENTINELS)=.*\n", "", script.read_text()))
    ha.cli("rollout")
    ha.inner.runtime.signal(node, signal.SIGKILL)
    eventually(lambda: node.pid not in [process.pid for process in ha.inner.of("redis")])
    high_availability.wait_until_protected(ha.inner.runtime)
