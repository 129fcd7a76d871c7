"""One HTTP request to the MCP endpoint, and what can be said of it before its message is read."""

import hashlib
import re
from typing import Literal

from mcp_types import DEFAULT_NEGOTIATED_VERSION
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS
from starlette.requests import Request
from starlette.types import Message, Receive, Scope, Send

from ..execution.attempt import Call
from ..hosts.connection import Facts
from ..server.worker import Worker
from ..sessions.session import Session
from . import wire
from .traffic import try_later
from .wire import Refusal

SCOPE_KEY = "mcp_replicas"

_LEGACY: dict[bytes | None, Facts] = {version.encode(): Facts(version) for version in HANDSHAKE_PROTOCOL_VERSIONS}
_LEGACY[None] = Facts(DEFAULT_NEGOTIATED_VERSION)
_SESSION_ID = re.compile(r"[0-9a-f]{32}")


class Inbound:
    __slots__ = (
        "accepts",
        "body",
        "call",
        "headers",
        "modern",
        "principal",
        "receive",
        "scope",
        "send",
        "version",
        "worker",
    )

    def __init__(self, worker: Worker, scope: Scope, receive: Receive, send: Send) -> None:
        self.worker = worker
        self.scope = scope
        self.receive = receive
        self.send = send
        self.headers: dict[bytes, bytes]
        self.call: Call
        self.headers, self.call = scope.pop(SCOPE_KEY)
        self.version = self.headers.get(b"mcp-protocol-version")
        self.modern = self.version not in _LEGACY
        self.accepts = wire.accepts(self.headers.get(b"accept"))
        self.body = b""
        principal = worker.hosted.principal() if "user" in scope else None
        self.principal = hashlib.sha256(principal.encode(errors="replace")).hexdigest()[:32] if principal else ""
        self.call.caller = self.principal or (scope.get("client") or ("",))[0]
        if b"mcp-session-id" in self.headers and not self.has_sessions:
            # FastMCP would key a caller's state on an id that any other caller can send too.
            del self.headers[b"mcp-session-id"]
            scope["headers"][:] = [header for header in scope["headers"] if header[0] != b"mcp-session-id"]

    @property
    def has_sessions(self) -> bool:
        return self.worker.sessions is not None and not self.modern

    @property
    def is_tied_here(self) -> bool:
        """Whether it belongs to a session that lives in this process."""
        return self.worker.settings.profile == "sticky" and not self.modern and b"mcp-session-id" in self.headers

    @property
    def should_be_handed_back(self) -> bool:
        """Whether this worker has lost Redis, and nginx would give the request to another replica."""
        link = self.worker.link
        return self.call.may_be_handed_back and link is not None and link.fault is not None and not self.is_tied_here

    @property
    def sessionless_facts(self) -> Facts:
        """All that is known of a legacy client without a session."""
        return _LEGACY[self.version]

    def header(self, name: bytes) -> str | None:
        value = self.headers.get(name)
        return None if value is None else value.decode("latin-1")

    def as_request(self) -> Request:
        """What a handler sees, whose body can be read again."""
        return Request(self.scope, self._receive_again)

    async def _receive_again(self) -> Message:
        body, self.body = self.body, b""
        return {"type": "http.request", "body": body} if body else await self.receive()

    async def take_from_rate_limit(self, kind: Literal["requests", "others"]) -> None:
        """Each kind has an allowance of its own, so that a caller at the limit can still cancel."""
        limit, caller = self.worker.rate_limit, self.call.caller
        if limit and not self.call.was_tried and (seconds := await limit.seconds_to_wait(f"{kind}:{caller}")):
            cause = f"over the limit of {limit.per_minute} requests a minute (MCP_REPLICAS_RATE_LIMIT)"
            raise try_later(self.call, 429, cause, seconds)

    async def find_session(self) -> Session:
        assert self.worker.sessions is not None
        id = self.header(b"mcp-session-id")
        if not id:
            raise Refusal(400, "Bad Request: Missing session ID")
        if _SESSION_ID.fullmatch(id) and (session := await self.worker.sessions.find(id, self.principal)):
            self.call.session = session.state
            return session
        # nginx forgets which replica has a session when it restarts: have it ask the others.
        search = self.is_tied_here and self.call.may_be_retried
        raise Refusal(404, "Session not found", headers=[(b"x-accel-redirect", b"@search")] if search else ())

    def session_headers(self, id: str) -> wire.Headers:
        header = (b"mcp-session-id", id.encode())
        return (header, (b"x-sticky-session", header[1])) if self.worker.settings.profile == "sticky" else (header,)
