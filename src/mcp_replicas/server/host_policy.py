"""The Host and Origin checks against DNS rebinding, and CORS."""

import functools
from urllib.parse import urlsplit

from starlette.types import Scope

from ..settings import Settings
from ..transport.jsonrpc import Headers, Refusal

_LOOPBACK = frozenset({"localhost", "127.0.0.1", "::1"})


class HostPolicy:
    """This allows the hosts and origins of loopback and of the settings, and gives those origins CORS headers."""

    def __init__(self, settings: Settings) -> None:
        public = [str(settings.public_url)] if settings.public_url else []
        self._hosts = _LOOPBACK | {_host(entry) for entry in (*settings.allowed_hosts, *public)}
        self._origins = {_origin(entry) for entry in (*settings.allowed_origins, *public)}
        self._is_listed = functools.lru_cache(maxsize=64)(self._is_listed_host)

    def check(self, scope: Scope, headers: dict[bytes, bytes]) -> Headers:
        """The CORS headers of the response. Raises `Refusal`."""
        if len(headers) != len(scope["headers"]):
            _refuse_repeats(scope["headers"])
        host = headers.get(b"host", b"")
        # The address that the request arrived at is no name, so it cannot have been rebound.
        if not self._is_listed(host) and _host(host.decode("latin-1")) != (scope.get("server") or ("-",))[0]:
            raise Refusal(421, f"Host {host[:100].decode('latin-1')!r} is not in MCP_REPLICAS_ALLOWED_HOSTS")
        origin = headers.get(b"origin")
        if not origin:
            return ()
        if not self._allows(origin.decode("latin-1")):
            raise Refusal(403, f"Origin {origin[:100].decode('latin-1')!r} is not in MCP_REPLICAS_ALLOWED_ORIGINS")
        return (
            (b"access-control-allow-origin", origin),
            (b"access-control-expose-headers", b"Mcp-Session-Id, WWW-Authenticate, Retry-After, X-Replica"),
            (b"vary", b"Origin"),
        )

    def _is_listed_host(self, host: bytes) -> bool:
        return "*" in self._hosts or _host(host.decode("latin-1")) in self._hosts

    def _allows(self, origin: str) -> bool:
        is_local = origin.startswith(("http://", "https://")) and _host(origin) in _LOOPBACK
        return is_local or "*" in self._origins or _origin(origin) in self._origins


def preflight(headers: dict[bytes, bytes]) -> Headers:
    # `Mcp-Param-*` headers are named by each tool, so there is no fixed list to give.
    return (
        (b"access-control-allow-methods", b"GET, POST, DELETE"),
        (b"access-control-allow-headers", headers.get(b"access-control-request-headers", b"*")),
        (b"access-control-max-age", b"3600"),
    )


def _refuse_repeats(headers: Headers) -> None:
    for name, status in ((b"host", 421), (b"origin", 403)):
        if sum(other == name for other, _ in headers) > 1:
            raise Refusal(status, f"The {name.decode()} header appears more than once")


def _host(text: str) -> str:
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
    except ValueError:
        return "?"
    return parts.hostname if parts.hostname and "@" not in parts.netloc else "?"


def _origin(text: str) -> str:
    scheme, separator, rest = text.lower().partition("://")
    default_port = {"http": ":80", "https": ":443"}.get(scheme, "")
    return scheme + separator + rest.partition("/")[0].removesuffix(default_port)
