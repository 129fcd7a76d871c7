"""Real servers for the demo. Each runs in an empty folder, so the user's own files and settings play no part."""

import socket
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from subprocess import Popen

import uvicorn
from starlette.types import ASGIApp

from ...deploy.launcher import MCP_REPLICAS, START_SECONDS, ChildProcess, RedisProcess, ReplicaProcess


@contextmanager
def stdio() -> Iterator[Popen[bytes]]:
    """The example counter, on its stdin and stdout."""
    command = [*MCP_REPLICAS, "serve", "--stdio"]
    with tempfile.TemporaryDirectory() as folder, ChildProcess(command, Path(folder, "log"), pipes=True) as process:
        yield process.popen


@contextmanager
def replica(name: str, **settings: str) -> Iterator[str]:
    """One replica of the example counter. Yields its URL."""
    with (
        tempfile.TemporaryDirectory() as folder,
        ReplicaProcess(Path(folder), None, replica=name, **settings) as process,
    ):
        yield process.url


@contextmanager
def redis() -> Iterator[str]:
    with tempfile.TemporaryDirectory() as folder, RedisProcess(Path(folder)) as process:
        yield process.url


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
            thread.join(START_SECONDS)
