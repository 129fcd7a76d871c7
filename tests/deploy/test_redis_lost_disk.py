"""With HA=1, the whole stack keeps counts and sessions when the primary restarts without its data."""

import signal
import subprocess

import pytest

from mcp_replicas.deploy import high_availability
from tests.support.caller import LEGACY, Caller
from tests.support.stack import running_stack

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

EMPTY = "rm -r ./*"
# Into a new file: Redis still runs, and would append to a shortened one after half a command.
HALVE = """for file in appendonlydir/*.incr.aof; do
  head -c $(($(wc -c <"$file") / 2)) "$file" >half && mv half "$file"
done"""


def damage(stack, node, script):
    if stack.inner.deployment.runtime == "docker":
        subprocess.run(["docker", "exec", node.handle, "sh", "-ec", script], check=True)
    else:
        subprocess.run(["sh", "-ec", script], cwd=stack.folder / ".mcp-replicas/data" / node.name, check=True)


def test_counts_and_sessions_outlast_the_primarys_disk(tmp_path, runtime):
    options = {"profile": "shared", "replicas": 1, "workers": 1, "redis_timeout": 25}  # for a busy machine
    with running_stack(tmp_path, runtime=runtime, ha=True, **options) as stack, Caller(stack.url, LEGACY) as caller:
        caller.initialize()
        processes, count = stack.inner.runtime, 0

        def count_on(times):
            nonlocal count
            for _ in range(times):
                count += 1
                assert [caller.value(tool)["count"] for tool in ("counter", "session_counter")] == [count, count]

        for script in (EMPTY, HALVE):
            count_on(50)
            primary = high_availability.primary(processes)
            damage(stack, primary, script)
            processes.signal(primary, signal.SIGKILL)
            processes.revive(primary)
            count_on(1)
            high_availability.wait_until_protected(processes)

        # With no node left running, only the data shows which has the newest writes.
        count_on(50)
        damage(stack, high_availability.primary(processes), HALVE)
        nodes = stack.inner.of("redis")
        for signum in (signal.SIGSTOP, signal.SIGKILL):
            for node in nodes:
                processes.signal(node, signum)
        for node in nodes:
            processes.revive(node)
        high_availability.wait_until_protected(processes)
        count_on(1)
