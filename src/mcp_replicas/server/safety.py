"""Refuses the set-ups that would seem to work and be wrong or open."""

import contextlib
import fcntl
import functools
import logging
import multiprocessing
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from ipaddress import ip_address
from pathlib import Path
from typing import Any

from ..errors import SetupError
from ..settings import Settings, is_loopback

_NEEDS_REDIS = "would each keep their own state: set MCP_REPLICAS_REDIS_URL"
_NEEDS_AUTH = (
    "Refusing to publish on {} without auth. Set MCP_REPLICAS_TOKENS or MCP_REPLICAS_JWKS_URL, "
    "or MCP_REPLICAS_PUBLIC=1 if anyone may call this server."
)


def check(settings: Settings, *, server_has_auth: bool) -> None:
    if settings.redis_url is None and settings.shares_state:
        if settings.workers > 1 or settings.proxy_secret_file:
            raise SetupError(f"Several workers or replicas {_NEEDS_REDIS}")
        if settings.session_store == "redis":
            raise SetupError("The shared profile keeps sessions in Redis: set MCP_REPLICAS_REDIS_URL")
    if settings.rate_limit and not settings.uses_redis:
        raise SetupError("MCP_REPLICAS_RATE_LIMIT needs Redis")
    if settings.has_auth and server_has_auth:
        raise SetupError("The server has auth of its own: unset MCP_REPLICAS_TOKENS and MCP_REPLICAS_JWKS_URL")
    if not (is_loopback(settings.bind) or may_publish(settings, server_has_auth)):
        raise SetupError(_NEEDS_AUTH.format(settings.bind))


def may_publish(settings: Settings, server_has_auth: bool) -> bool:
    return settings.has_auth or server_has_auth or settings.public


def problem_with_address(scope: Mapping[str, Any]) -> str | None:
    """For a server that may not be published, since an ASGI server does not tell an app where it listens.

    It goes by the local address of the connection, which no header can change.
    """
    return _problem_with_address(scope["server"][0]) if scope.get("server") else None


@functools.lru_cache(maxsize=64)  # which also logs each address once
def _problem_with_address(host: str) -> str | None:
    try:
        address = ip_address(host)
    except ValueError:  # a Unix socket, or a test client
        return None
    if (getattr(address, "ipv4_mapped", None) or address).is_loopback:
        return None
    logging.getLogger(__name__).error(_NEEDS_AUTH.format(host))
    return _NEEDS_AUTH.format("this address")


@contextlib.contextmanager
def no_sibling_workers(settings: Settings) -> Iterator[None]:
    """Under the user's own gunicorn or uvicorn, only a lock that is named after their master shows a second worker."""
    must_be_alone = settings.session_store == "memory" or (settings.redis_url is None and settings.shares_state)
    if not must_be_alone or not ("gunicorn.arbiter" in sys.modules or multiprocessing.parent_process()):
        yield
        return
    path = Path(tempfile.gettempdir(), f"mcp-replicas-{os.getuid()}-{os.getppid()}.lock")
    with path.open("a") as lock:
        try:
            fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            problem = "cannot share the sessions of the sticky profile" if settings.redis_url else _NEEDS_REDIS
            raise SetupError(f"Several workers {problem}") from None
        try:
            yield
        finally:
            path.unlink(missing_ok=True)
