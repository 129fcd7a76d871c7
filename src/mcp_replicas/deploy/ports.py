"""Finds free ports, and explains why a port cannot be used."""

import errno
import fcntl
import os
import random
import socket
import tempfile
from itertools import chain
from pathlib import Path

from ..errors import SetupError

# Below the ephemeral range, where no outgoing connection can take a port while its server restarts.
_PORTS = range(10_000, 32_768)


def free_port() -> int:
    """Ports are handed out in turn, so that two stacks that start together are not given the same one."""
    with (private_folder() / "last-port").open("a+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        file.seek(0)
        last = int(file.read() or random.choice(_PORTS))
        in_turn = chain(range(last + 1, _PORTS.stop), _PORTS)
        port = next(port for port in in_turn if _listen_error("127.0.0.1", port) is None)
        file.truncate(0)
        file.write(str(port))
    return port


def private_folder() -> Path:
    """A temporary folder that all of this user's stacks share."""
    folder = Path(tempfile.gettempdir(), f"mcp-replicas-{os.getuid()}")
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise SetupError(f"{folder} belongs to another user")
    return folder


def require_free(host: str, port: int) -> None:
    error = _listen_error(host, port)
    if error is None:
        return
    if error.errno == errno.EADDRINUSE:
        raise SetupError(f"Port {port} is in use. Stop what listens there, or choose another with PORT= (--port).")
    raise SetupError(f"Cannot listen on {host} port {port}: {error.strerror}")


def _listen_error(host: str, port: int) -> OSError | None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return error
    return None
