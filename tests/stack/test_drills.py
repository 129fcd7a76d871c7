"""A short set of the drills, and proof that they can fail."""

import itertools
import json
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from tests.support.caller import Caller
from tests.support.docs import ROOT
from tests.support.processes import eventually
from tests.support.stack import running_stack

WITHOUT_DEDUPLICATION = """
from mcp_replicas.state import redis

check = "redis.call('HGET', record, write)"
assert check in redis._WRITE
redis._WRITE = redis._WRITE.replace(check, "false")
"""

APPENDING = """
import os
import time
from mcp.server import MCPServer

mcp = MCPServer("appending")

@mcp.tool()
def append(line: str) -> str:
    with open("lines", "a") as file:
        file.write(f"{line} {os.getpid()}\\n")
    time.sleep(0.1)
    return line
"""


def drill(stack, *faults, check=True):
    done = stack.cli("drill", "--users", 12, *(f"--fault={fault}" for fault in faults), check=check)
    return done, json.loads(max((stack.folder / "reports").glob("drill-*.json")).read_text())


@pytest.mark.slow
@pytest.mark.timeout(400)
@pytest.mark.parametrize(
    ("runtime", "profile", "faults"),
    [
        ("native", "shared", ["kill-worker", "rollout", "kill-redis", "drop-replies"]),
        ("docker", "stateless", ["kill-replica", "scale", "cut-network"]),
    ],
)
def test_the_stack_hides_faults(tmp_path, runtime, profile, faults):
    with running_stack(tmp_path, profile=profile, runtime=runtime, replicas=2, workers=1) as stack:
        _, report = drill(stack, *faults)
    assert [(row["fault"], row["errors"], row["lost"], row["duplicated"]) for row in report["summary"]] == [
        (fault, "0", "0", "0") for fault in faults
    ]
    assert all(run["marks"] and run["figures"]["ok"] > 100 for run in report["runs"])


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_data_survives_entering_ha_losing_the_primary_and_leaving_ha(tmp_path):
    with running_stack(tmp_path, replicas=1) as stack:
        assert Caller(stack.url).value("counter")["count"] == 1
        stack.up("--ha", "--replicas", 1)
        assert Counter(process["role"] for process in stack.status()["processes"])["sentinel"] == 3
        assert drill(stack, "kill-primary")[1]["passed"]
        assert Caller(stack.url).value("counter")["count"] == 2
        stack.up("--replicas", 1)
        assert Caller(stack.url).value("counter")["count"] == 3


@pytest.mark.slow
def test_without_deduplication_the_drill_reports_duplicates(tmp_path):
    counter = (ROOT / "services/counter/server.py").read_text()
    (tmp_path / "server.py").write_text(counter + WITHOUT_DEDUPLICATION)
    with running_stack(tmp_path, "server.py", replicas=1) as stack:
        done, report = drill(stack, "drop-replies", check=False)
    assert done.returncode == 1 and "FAIL" in done.stdout
    assert report["runs"][0]["verdict"]["duplicated"] > 0


def test_a_tool_with_outside_effects_that_is_killed_again_and_again_never_runs_twice(tmp_path):
    (tmp_path / "server.py").write_text(APPENDING)
    (lines := tmp_path / "lines").touch()
    numbers, answers, stop = itertools.count(), {}, threading.Event()

    def keep_calling():
        with Caller(stack.url) as caller:
            while not stop.is_set():
                line = str(next(numbers))
                answers[line] = caller.call("append", {"line": line})

    def written():
        return [line.split() for line in lines.read_text().splitlines()]

    with running_stack(tmp_path, "server.py") as stack, ThreadPoolExecutor(40) as pool:
        callers, killed = [pool.submit(keep_calling) for _ in range(40)], set()
        try:
            for _ in range(10):
                seen = len(written())
                pid = eventually(lambda seen=seen: [pid for _, pid in written()[seen:] if pid not in killed])[-1]
                psutil.Process(int(pid)).kill()
                killed.add(pid)
        finally:
            stop.set()
        for caller in callers:
            caller.result()

    runs = Counter(line for line, _ in written())
    assert set(runs.values()) == {1}
    unknown = [line for line, answer in answers.items() if "error" in answer]
    assert {answers[line]["error"]["data"]["outcome"] for line in unknown} == {"unknown"}
    assert sum(runs[line] for line in unknown) >= 5  # the kills did land in the middle of calls
    assert all(runs[line] == 1 for line in answers.keys() - unknown)
