import errno
import random
import socket

from ..errors import SetupError


def free_port() -> int:
    """A port below the ephemeral range, where no outgoing connection can take it while its server restarts."""
    while True:
        port = random.SystemRandom().randrange(10_000, 32_768)
        if _obstacle("127.0.0.1", port) is None:
            return port


def require_free(host: str, port: int) -> None:
    if (error := _obstacle(host, port)) is None:
        return
    if error.errno == errno.EADDRINUSE:
        raise SetupError(f"Port {port} is in use. Stop what listens there, or choose another with PORT= (--port).")
    raise SetupError(f"Cannot listen on {host} port {port}: {error.strerror}")


def _obstacle(host: str, port: int) -> OSError | None:
    try:
        socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    except OSError as error:
        return error
    return None
