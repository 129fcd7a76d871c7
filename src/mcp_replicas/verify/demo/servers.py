"""Real servers on free loopback ports, for the demo. Each ends with its `with` block."""

import os
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager

import uvicorn
from starlette.types import ASGIApp

from ...deploy.assets import SHIPPED
from ...deploy.ports import free_port
from ...deploy.programs import find
from ...errors import SetupError
from ..client.blocking_http import HttpConnection, NotSent
from ..client.target import Target

COUNTER = SHIPPED / "services/counter/server.py"
SERVE = [sys.executable, "-m", "mcp_replicas", "serve", f"{COUNTER}:mcp"]
WAIT_SECONDS = 60


@contextmanager
def process(
    command: Sequence[str], is_ready: Callable[[], bool] | None = None, **settings: str
) -> Iterator[subprocess.Popen[bytes]]:
    """Run in an empty folder with only the given `MCP_REPLICAS_*` settings, so that the user's own play no part.

    Without `is_ready` it is a stdio server, and its standard output is the caller's to read.
    """
    env = {name: value for name, value in os.environ.items() if not name.startswith("MCP_REPLICAS_")}
    env |= {f"MCP_REPLICAS_{name.upper()}": value for name, value in settings.items()}
    pipe = subprocess.PIPE
    with (
        tempfile.TemporaryDirectory() as folder,
        tempfile.TemporaryFile() as log,
        subprocess.Popen(
            command, cwd=folder, env=env, stdin=pipe, stdout=log if is_ready else pipe, stderr=log
        ) as child,
    ):
        try:
            deadline = time.monotonic() + WAIT_SECONDS
            while is_ready and not is_ready():
                if child.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    raise SetupError(f"{' '.join(command)} did not start:\n{log.read().decode(errors='replace')}")
                time.sleep(0.05)
            yield child
        finally:
            child.terminate()
            try:
                child.wait(WAIT_SECONDS)
            finally:
                child.kill()


@contextmanager
def replica(name: str, **settings: str) -> Iterator[str]:
    """One process of the counter service. Yields its URL."""
    port = free_port()
    with process([*SERVE, "--port", str(port)], lambda: answers_ready(port), replica=name, **settings):
        yield f"http://127.0.0.1:{port}/mcp"


@contextmanager
def redis() -> Iterator[str]:
    port = free_port()
    command = [str(find("redis-server")), "--bind", "127.0.0.1", "--port", str(port), "--save", ""]
    with process(command, lambda: accepts(port)):
        yield f"redis://127.0.0.1:{port}"


@contextmanager
def asgi(app: ASGIApp) -> Iterator[str]:
    """Any ASGI app, in a thread. The socket listens from the start, so early requests just wait."""
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"
        thread = threading.Thread(target=server.run, args=([listener],), daemon=True)
        thread.start()
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(WAIT_SECONDS)


def answers_ready(port: int) -> bool:
    try:
        with closing(HttpConnection(Target(f"http://127.0.0.1:{port}/readyz"))) as connection:
            return connection.send("GET", {}, b"", time.monotonic() + 5).status == 200
    except (NotSent, OSError):
        return False


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
