"""A handler's ways to its client: progress, logs and requests, on its call's response or on the GET stream."""

import asyncio
import contextlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import Any, get_args

import anyio
from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import NoBackChannelError
from mcp.shared.jsonrpc_dispatcher import progress_token_from_params
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from mcp_types import JSONRPCRequest, LoggingLevel, ProgressToken, RequestId

from ..hosts.connection import ClientDetails, LightConnection
from ..outcomes import Unavailable
from ..sessions.session import STANDALONE, Session
from . import jsonrpc
from .request import HttpRequest
from .response import ResponseWriter, priming_event, sse_event
from .server_requests import Emit
from .session_manager import SessionManager
from .streams.call import CallLog

# A handler that emits in a tight loop gives way to the log, and to other calls, after this many bytes.
YIELD_BYTES = 32 * 2**10

_SEVERITY = {level: rank for rank, level in enumerate(get_args(LoggingLevel))}

current_channel: ContextVar["Channel | None"] = ContextVar("current_channel", default=None)


class Channel:
    """A channel is the SDK's `DispatchContext` for one message: what its handler sends goes out on its response.

    In a session each event is also logged, so that the client can resume the stream. Once the channel has answered, it
    drops all else. A notification has no `message` or `response`, so its channel is closed from the start.
    """

    _sessions: SessionManager  # set together with `session`

    def __init__(
        self, request: HttpRequest, message: JSONRPCRequest | None = None, response: ResponseWriter | None = None
    ) -> None:
        self.request_id: RequestId | None = message.id if message else None
        self.message_metadata = ServerMessageMetadata(None, request.for_handler())
        self.session: Session | None = None
        self.open_server_requests = 0
        self._is_closed = response is None
        self._no_session = _MODERN_OUTBOUND if request.is_modern else _SESSIONLESS_OUTBOUND
        self._params = message.params if message else None
        self._response = response
        self._log: CallLog | None = None
        self._bytes_since_yield = 0
        self._cancelled: anyio.Event | None = None

    def connect_in(self, sessions: SessionManager, session: Session) -> LightConnection:
        """The kernel's connection for a message in a session. A session in memory keeps one for its whole life."""
        self._sessions, self.session = sessions, session
        if session.client.version >= "2025-11-25":  # older clients do not come back for the rest of a stream
            self.message_metadata.close_sse_stream = self._disconnect
            self.message_metadata.close_standalone_sse_stream = self._disconnect_standalone
        connection = session.connection or LightConnection(
            session.client, _SessionOutbound(sessions, session), session.id
        )
        if sessions.is_in_memory:
            session.connection = connection
        return connection

    def connect(self, client: ClientDetails) -> LightConnection:
        """The kernel's connection for a message without a session."""
        return LightConnection(client, self._no_session)

    async def release(self, connection: LightConnection) -> None:
        if self.session is None or self.session.connection is None:
            await connection.close()

    def close(self) -> None:
        self._is_closed = True
        # These refer back to the channel, and would leave the whole request to the garbage collector.
        self.message_metadata.close_sse_stream = self.message_metadata.close_standalone_sse_stream = None

    @property
    def transport(self) -> TransportContext:
        headers = self.message_metadata.request_context.headers
        return TransportContext(kind="streamable-http", can_send_request=self.can_send_request, headers=headers)

    @property
    def progress_token(self) -> ProgressToken | None:
        return progress_token_from_params(self._params)

    @property
    def cancel_requested(self) -> anyio.Event:
        self._cancelled = self._cancelled or anyio.Event()
        return self._cancelled

    @property
    def can_send_request(self) -> bool:
        return self.session is not None and self._can_reach_client

    @property
    def _can_reach_client(self) -> bool:
        """Whether an event would reach the client, now or when it resumes the stream."""
        if self._is_closed or self._response is None or not self._response.accepts.sse:
            return False
        return self._response.is_open or self._log is not None

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        if self.session is None:
            return await self._no_session.send_raw_request(method, params)
        if not self._can_reach_client:
            raise _no_back_channel(method, "this call's response is closed, or the client does not accept SSE")
        return await self.ask(self.session.id, self._emit, method, params, opts)

    async def ask(
        self, session_id: str, emit: Emit, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None
    ) -> dict[str, Any]:
        self.open_server_requests += 1
        try:
            return await self._sessions.server_requests.ask(session_id, emit, method, params, opts or {})
        finally:
            self.open_server_requests -= 1

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None) -> None:
        if self._can_reach_client and _passes_log_level(self.session, method, params):
            await self._emit(jsonrpc.outgoing(method, params))

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        token = self.progress_token
        if token is not None:
            params = {"progressToken": token, "progress": progress, "total": total, "message": message}
            await self.notify("notifications/progress", {k: v for k, v in params.items() if v is not None})

    async def heartbeat(self) -> None:
        assert self._response is not None
        if self._log:
            self._log.add(b"", is_delivered=self._response.is_open)
        elif self._can_reach_client and (priming := self._start_log()):
            await self._response.write(priming)
        await self._response.heartbeat()

    async def answer(self, status: int, member: bytes) -> None:
        """The first answer counts."""
        if self._is_closed or self._response is None:
            return
        self._is_closed = True
        body = jsonrpc.response(self.request_id, member)
        event_id = self._log.add(body, is_delivered=self._response.is_open, is_last=True) if self._log else ""
        await self._response.finish(status, body, event_id)

    def _start_log(self) -> bytes:
        """In a session, starts the stream's log unless it has one, and returns the priming event to send first."""
        if self._log or self.session is None or self.request_id is None:
            return b""
        self._log = CallLog(self._sessions, self.session.id, self.request_id)
        return priming_event(self._log.add(b"", is_delivered=True), self.session.client.version)

    async def _emit(self, payload: bytes, server_request: str = "") -> None:
        if self._is_closed or self._response is None:
            return
        priming, event_id = self._start_log(), ""
        if self._log:
            event_id = self._log.add(payload, is_delivered=self._response.is_open, server_request=server_request)
        await self._response.write(priming + sse_event(payload, event_id))
        self._bytes_since_yield += len(payload)
        if self._bytes_since_yield > YIELD_BYTES:
            self._bytes_since_yield = 0
            await asyncio.sleep(0)
            if self._log:
                await asyncio.wait([self._log.last_write])

    async def _disconnect(self) -> None:
        if self._can_reach_client and self._response:
            await self._response.write(self._start_log(), is_last=True)

    async def _disconnect_standalone(self) -> None:
        """A stream has one reader, so naming a new one ends the old one's response."""
        assert self.session is not None
        await self._sessions.store.attach(self.session.id, STANDALONE, next(self._sessions.names))


class _SessionOutbound:
    """This is the SDK's `Outbound` for a session: what a handler sends to its connection goes to the GET stream."""

    __slots__ = ("_session", "_sessions")

    def __init__(self, sessions: SessionManager, session: Session) -> None:
        self._sessions = sessions
        self._session = session

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        channel, id = current_channel.get(), self._session.id
        if channel is None or channel.session is None or channel.session.id != id:
            return await self._sessions.server_requests.ask(id, self._post, method, params, opts or {})
        # On the asking call's own response where possible: many clients never open a GET stream.
        if channel.can_send_request:
            return await channel.send_raw_request(method, params, opts)
        return await channel.ask(id, self._post, method, params, opts)

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None) -> None:
        if _passes_log_level(self._session, method, params):
            with contextlib.suppress(Unavailable):  # the SDK promises that notifying never raises
                await self._post(jsonrpc.outgoing(method, params))

    async def _post(self, payload: bytes, server_request: str = "") -> None:
        await self._sessions.store.append_standalone(self._session.id, payload, server_request)


class _NoOutbound:
    """This is the `Outbound` without a session. Like the SDK's, it refuses requests and drops the rest."""

    def __init__(self, reason: str) -> None:
        self._reason = reason

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        raise _no_back_channel(method, self._reason)

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None) -> None:
        pass


_MODERN_OUTBOUND = _NoOutbound("")
_SESSIONLESS_OUTBOUND = _NoOutbound(
    "a client on this protocol version needs a session for that: run the `shared` profile"
)


def _no_back_channel(method: str, reason: str) -> NoBackChannelError:
    error = NoBackChannelError(method)
    if reason:
        error.error.message = f"Cannot send {method!r}: {reason}"
    return error


def _passes_log_level(session: Session | None, method: str, params: Mapping[str, Any] | None) -> bool:
    if method != "notifications/message" or session is None or not session.log_level:
        return True
    return _SEVERITY.get((params or {}).get("level"), len(_SEVERITY)) >= _SEVERITY[session.log_level]
