"""Single real processes, for tests that need less than a whole stack."""

import contextlib
import os
import signal
import subprocess
import sys
import time

import httpx2
import redis

from mcp_replicas.deploy.ports import free_port
from mcp_replicas.deploy.programs import find


def variables(**settings):
    return {f"MCP_REPLICAS_{name.upper()}": str(value) for name, value in settings.items()}


def eventually(condition, seconds=20):
    """Polls until `condition` returns something true, and returns that."""
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.02)
    return result


class Process:
    def __init__(self, command, log, env=None):
        self._command, self._env, self.log = [str(part) for part in command], os.environ | (env or {}), log

    def __enter__(self):
        self.start()
        return self

    def __exit__(self, *_):
        self.kill()

    def start(self):
        with self.log.open("a") as log:
            self.popen = subprocess.Popen(
                self._command, env=self._env, cwd=self.log.parent, stdout=log, stderr=log, start_new_session=True
            )
        try:
            eventually(lambda: self.popen.poll() is not None or self.is_ready(), 60)
            assert self.popen.poll() is None, self.log.read_text()
        except BaseException:
            self.kill()
            raise

    def signal_all(self, number):
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.popen.pid, number)

    def kill(self):
        if self.popen.returncode is None:
            self.signal_all(signal.SIGKILL)
            self.popen.wait()


class Redis(Process):
    """Durable, so that `kill` and `start` keep the data."""

    def __init__(self, folder, *options):
        self.port = free_port()
        self.url = f"redis://127.0.0.1:{self.port}"
        self.client = redis.Redis.from_url(self.url)
        durable = [
            "--appendonly",
            "yes",
            "--appendfsync",
            "always",
            "--appenddirname",
            f"aof-{self.port}",
            "--save",
            "",
        ]
        command = [find("redis-server"), "--bind", "127.0.0.1", "--port", self.port, *durable, *options]
        super().__init__(command, folder / f"redis-{self.port}.log")

    def is_ready(self):
        with contextlib.suppress(redis.ConnectionError):
            return self.client.ping()


class Replica(Process):
    """`mcp-replicas serve`. Keyword arguments are settings: `grace=2` is MCP_REPLICAS_GRACE."""

    def __init__(self, folder, app=None, **settings):
        self.port = free_port()
        self.base = f"http://127.0.0.1:{self.port}"
        self.url = f"{self.base}/mcp"
        env = variables(**settings) | {"TMPDIR": str(folder)}
        command = [sys.executable, "-m", "mcp_replicas", "serve", *([app] if app else []), "--port", self.port]
        super().__init__(command, folder / f"replica-{self.port}.log", env)

    def is_ready(self):
        with contextlib.suppress(httpx2.TransportError):
            return httpx2.get(f"{self.base}/readyz", verify=False, trust_env=False).status_code == 200
