"""The real stack, driven through the real command."""

import contextlib
import json
import os
import subprocess

import pytest

from mcp_replicas.deploy.docker import engine_answers
from mcp_replicas.deploy.launcher import MCP_REPLICAS
from mcp_replicas.deploy.ports import free_port
from mcp_replicas.deploy.stack import Stack
from tests.support.processes import variables


class RunningStack:
    """Runs commands in one folder, as a user would. `inner` is the `Stack` that those commands act on."""

    def __init__(self, folder, env=None, command=MCP_REPLICAS):
        self.folder = folder
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/mcp"
        self.env = env or {}
        self._command = command

    def cli(self, *arguments, check=True, env=None):
        done = subprocess.run(
            [*self._command, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.env | (env or {}),
            capture_output=True,
            text=True,
        )
        assert not (check and done.returncode), done.stdout + done.stderr
        return done

    def start(self, *arguments, env=None):
        """The command, still running, in a process group of its own as under a shell."""
        return subprocess.Popen(
            [*self._command, *map(str, arguments)],
            cwd=self.folder,
            env=os.environ | self.env | (env or {}),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            start_new_session=True,
        )

    def up(self, *arguments, runtime="native", **options):
        return self.cli("up", "--port", self.port, "--runtime", runtime, *arguments, **options)

    def status(self):
        return json.loads(self.cli("status", "--json").stdout)

    @property
    def inner(self):
        return Stack.running(self.folder)

    @property
    def replica_urls(self):
        return [f"http://{replica.address}/mcp" for replica in self.inner.of("replica")]

    def redis(self, *command):
        inner = self.inner
        line = [*inner.runtime.redis_cli(inner.of("redis")[0]), *map(str, command)]
        return subprocess.run(line, capture_output=True, text=True, check=True).stdout.strip()


@contextlib.contextmanager
def running_stack(folder, app=None, profile="stateless", replicas=3, runtime="native", ha=False, **settings):
    """Keyword arguments beyond these are settings: `grace=2` is MCP_REPLICAS_GRACE."""
    require(runtime)
    stack = RunningStack(folder, variables(**settings))
    try:
        options = ["--profile", profile, "--replicas", replicas, *(["--ha"] if ha else []), *([app] if app else [])]
        stack.up(*options, runtime=runtime)
        yield stack
    finally:
        stack.cli("down", "--wipe")


def require(runtime):
    if runtime == "docker" and not engine_answers():
        pytest.skip("no Docker engine answers")
