"""Real clients hold whole sessions through nginx with three round-robin replicas in `shared`."""

import asyncio
import json
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
from uv import find_uv_bin

from mcp_replicas.deploy.programs import CACHE
from tests.support.node import install, node
from tests.support.stack import running_stack
from tests.transport.clients import python_2
from tests.transport.clients.conversation import transcripts

HERE = Path(__file__).parent
SESSIONS = 30
LEGACY, MODERN = "2025-11-25", "2026-07-28"

in_both_modes = pytest.mark.parametrize(("mode", "protocol"), [("auto", MODERN), ("legacy", LEGACY)])


@pytest.fixture(scope="module")
def url(tmp_path_factory):
    with running_stack(tmp_path_factory.mktemp("stack"), app=f"{HERE / 'server.py'}:mcp", profile="shared") as stack:
        yield stack.url


def assert_complete(sessions, protocol):
    assert len(sessions) == SESSIONS
    for seat, transcript in enumerate(sessions):
        replicas = set(transcript.pop("replicas"))
        assert transcript == {
            "protocol": protocol,
            "tools": ["add", "book", "climb", "announce"],
            "results": [
                {"result": seat + 100},
                {"result": f"Seat {seat} is for guest {seat}"},
                {"result": 3},
                {"result": seat},
            ],
            "questions": [f"Who has seat {seat}?"],
            "progress": [[1, 3, "Step 1"], [2, 3, "Step 2"], [3, 3, "Step 3"]],
            "changes": [
                ["notifications/resources/updated", f"seats://{seat}"],
                ["notifications/tools/list_changed", None],
                ["notifications/prompts/list_changed", None],
                ["notifications/resources/list_changed", None],
            ],
            "resource": f"Seat {seat}",
        }
        assert None not in replicas
        assert len(replicas) == 3


def printed(driver):
    assert driver.returncode == 0, driver.stderr
    return json.loads(driver.stdout)


def python_with(requirement):
    """Return the interpreter of a cached venv, since two versions of the SDK cannot share one."""
    venv = CACHE / "venvs" / requirement
    uv = [find_uv_bin(), "--quiet"]
    subprocess.run([*uv, "venv", "--allow-existing", "--python", sys.executable, venv], check=True)
    subprocess.run([*uv, "pip", "install", "--python", venv, requirement], check=True)
    return venv / "bin/python"


@in_both_modes
@pytest.mark.filterwarnings("ignore:resources/subscribe")
def test_the_python_client_2_completes_every_session(url, mode, protocol):
    assert_complete(asyncio.run(transcripts(partial(python_2.session, url, mode), SESSIONS)), protocol)


@pytest.mark.slow
def test_the_python_client_1_completes_every_session(url):
    command = [python_with("mcp==1.30.0"), "-m", "tests.transport.clients.python_1", url, str(SESSIONS)]
    driver = subprocess.run(command, cwd=HERE.parents[2], capture_output=True, text=True, check=False)
    assert_complete(printed(driver), LEGACY)


@pytest.mark.slow
def test_the_typescript_client_1_completes_every_session(url):
    modules = install("@modelcontextprotocol/sdk", "1.32.3")
    assert_complete(printed(node(HERE / "typescript_1.cjs", url, str(SESSIONS), NODE_PATH=str(modules))), LEGACY)


@pytest.mark.slow
@in_both_modes
def test_the_typescript_client_2_completes_every_session(url, mode, protocol):
    modules = install("@modelcontextprotocol/client", "2.6.0")
    driver = node(HERE / "typescript_2.cjs", url, str(SESSIONS), mode, NODE_PATH=str(modules))
    assert_complete(printed(driver), protocol)
