"""As a new user: the package installed away from the checkout, an empty folder, and the commands of the docs."""

import os
import ssl
import subprocess

import pytest
from uv import find_uv_bin

from tests.support.caller import LEGACY, MODERN, Caller, answer, messages
from tests.support.docs import ROOT, script_in, section, write_files
from tests.support.repository import copy_repository
from tests.support.stack import RunningStack, require

pytestmark = [pytest.mark.slow, pytest.mark.timeout(400)]

PAGE = "docs/your-server.md"
ACCEPT = {"action": "accept", "content": {"confirm": True}}


def run(*command, **options):
    done = subprocess.run(command, capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def installs(tmp_path_factory):
    """The bin folder of a virtual environment, for each way of installing."""
    folder, uv = tmp_path_factory.mktemp("installed"), find_uv_bin()
    source = copy_repository(ROOT, folder / "source")
    author = ["-c", "user.name=tests", "-c", "user.email=tests@example.com"]
    for command in (["init"], ["add", "."], [*author, "commit", "-m", "All"]):
        run("git", *command, cwd=source)
    run(uv, "build", "--out-dir", folder, source)
    origins = {"wheel": next(folder.glob("*.whl")).as_uri(), "git": f"git+{source.as_uri()}"}
    for name, origin in origins.items():
        run(uv, "venv", folder / name, cwd=ROOT)
        locked = ["--constraint", ROOT / "requirements-dev.lock", "--compile-bytecode"]
        run(uv, "pip", "install", "--python", folder / name, *locked, f"mcp-replicas[stack] @ {origin}")
    return {name: folder / name / "bin" for name in origins}


@pytest.mark.parametrize(("origin", "runtime"), [("wheel", "docker"), ("git", "native")])
def test_up_and_loadtest_work_in_an_empty_folder(installs, tmp_path, origin, runtime):
    require(runtime)
    stack = RunningStack(tmp_path, command=[installs[origin] / "mcp-replicas"])
    try:
        stack.up(runtime=runtime)
        assert "PASS" in stack.cli("loadtest", "--duration", "1s", "--users", 12).stdout
    finally:
        stack.cli("down", "--wipe")


@pytest.mark.parametrize(("heading", "runtime"), [("Write the server", "docker"), ("FastMCP", "native")])
def test_the_docs_take_a_server_to_three_replicas_with_auth_and_tls(installs, tmp_path_factory, heading, runtime):
    require(runtime)
    folder = tmp_path_factory.mktemp(f"shop-{os.getpid()}-")
    stack = RunningStack(folder, command=[installs["wheel"] / "mcp-replicas"])
    write_files(section(PAGE, "Write the server"), folder)
    write_files(section(PAGE, heading), folder)
    steps = ("Add auth and TLS", "Keep the deployment in your project", "Run it and check it")
    script = "".join(script_in(section(PAGE, step)) for step in steps)
    script = script.replace("--port 8931", f"--port 8931 --runtime {runtime}").replace("8931", str(stack.port))
    try:
        env = os.environ | {"PATH": f"{installs['wheel']}:{os.environ['PATH']}"}
        printed = run("sh", "-ec", f'{script}echo "$MCP_TOKEN"', cwd=folder, env=env)
        assert "Findings: 0" in printed and "PASSED   request-state" in printed
        url, trust = f"https://localhost:{stack.port}/mcp", ssl.create_default_context(cafile=folder / "tls/tls.crt")
        assert Caller(url, verify=trust).request("tools/list").status_code == 401
        token = {"authorization": f"Bearer {printed.split()[-1]}"}
        an_order_reaches_listeners_of_both_eras(Caller(url, LEGACY, token, trust), Caller(url, MODERN, token, trust))
    finally:
        stack.cli("down", "--wipe")


def an_order_reaches_listeners_of_both_eras(legacy, modern):
    orders = {"uri": "shop://orders"}
    assert "result" in answer(legacy.initialize().request("resources/subscribe", orders))
    before = int(answer(modern.request("resources/read", orders))["result"]["contents"][0]["text"])
    listen = modern.message("subscriptions/listen", {"notifications": {"resourceSubscriptions": [orders["uri"]]}})
    with legacy.open("GET") as get_stream, modern.open("POST", listen) as listen_stream:
        heard = messages(listen_stream)
        assert next(heard)["method"] == "notifications/subscriptions/acknowledged"
        with legacy.open("POST", legacy.message("tools/call", {"name": "order"})) as call:
            stream = messages(call)
            question = next(stream)
            assert question["params"]["message"] == "Order from Tea & Co?"
            legacy.post({"jsonrpc": "2.0", "id": question["id"], "result": ACCEPT})
            assert next(stream)["result"]["content"][0]["text"].startswith(f"The {before + 1}")
        assert next(heard)["params"]["uri"] == next(messages(get_stream))["params"]["uri"] == orders["uri"]
