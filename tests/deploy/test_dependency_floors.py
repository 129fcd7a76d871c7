"""A server's dependencies never take a package below the version that mcp-replicas needs."""

import os
import re
import secrets
import subprocess
import tomllib

import pytest

from tests.support.docs import ROOT
from tests.support.stack import RunningStack, require

SERVER = (ROOT / "services/counter/server.py").read_text()


def test_the_install_script_lists_the_dependencies_of_pyproject():
    listed = re.search(r"<<'END'\n(.*?)\nEND", (ROOT / "services/install.sh").read_text(), re.DOTALL)[1]
    assert listed.splitlines() == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("file", "text", "named"),
    [
        ("requirements.txt", "redis==5.2.1", "mcp-replicas needs redis[hiredis]>="),
        ("requirements.txt", "anyio==3.7.1", "anyio==3.7.1"),  # too old for a dependency of ours
        (
            "pyproject.toml",
            '[project]\nname = "shop"\nversion = "1"\ndependencies = ["redis"]\n'
            '[tool.uv]\noverride-dependencies = ["redis==5.2.1"]',
            "mcp-replicas needs redis[hiredis]>=",
        ),
    ],
    ids=["pin", "indirect", "override"],
)
def test_a_native_stack_names_the_conflict(stack, file, text, named):
    (stack.folder / "server.py").write_text(SERVER)
    (stack.folder / file).write_text(text)
    refusal = stack.up("server.py", "--replicas", 1, check=False)
    assert refusal.returncode and named in refusal.stderr


@pytest.mark.slow
@pytest.mark.timeout(400)
def test_the_image_of_a_project_from_init_names_the_conflict(tmp_path):
    require("docker")
    (tmp_path / "server.py").write_text(SERVER)
    (tmp_path / "requirements.txt").write_text("redis==5.2.1")
    RunningStack(tmp_path).cli("init")
    env = os.environ | {"COMPOSE_PROJECT_NAME": f"floors-{secrets.token_hex(4)}"}
    try:
        command = ["docker", "compose", "build", "stateless"]
        build = subprocess.run(command, cwd=tmp_path, env=env, capture_output=True, text=True)
        assert build.returncode and "mcp-replicas needs redis[hiredis]>=" in build.stdout + build.stderr
    finally:
        subprocess.run(["docker", "compose", "down", "--rmi", "local"], cwd=tmp_path, env=env, capture_output=True)
