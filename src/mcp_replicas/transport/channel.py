"""A handler's way to its client while its request runs: progress, logs and questions on the request's response."""

import asyncio
from collections.abc import Mapping
from typing import Any

import anyio
from mcp.shared.dispatcher import CallOptions
from mcp.shared.jsonrpc_dispatcher import progress_token_from_params
from mcp.shared.message import ServerMessageMetadata
from mcp.shared.transport_context import TransportContext
from mcp_types import ProgressToken, RequestId

from ..hosts.connection import Facts, LightConnection
from ..sessions.session import STANDALONE, Session
from . import wire
from .call_stream import CallStream
from .inbound import Inbound
from .outbound import NOWHERE, Standalone, is_wanted, no_back_channel
from .questions import Emit
from .reply import Reply, frame, priming_frame

# A handler that emits in a tight loop gives way to the log, and to other calls, after this many bytes.
YIELD_BYTES = 32 * 2**10


class Channel:
    """The SDK's `DispatchContext` for one message. A notification has no `reply`."""

    def __init__(
        self, inbound: Inbound, request_id: RequestId | None, params: Mapping[str, Any] | None, reply: Reply | None
    ) -> None:
        self.request_id = request_id
        self.message_metadata = ServerMessageMetadata(None, inbound.as_request())
        self.session: Session | None = None
        self.open_questions = 0
        self.is_closed = reply is None
        self._inbound = inbound
        self._params = params
        self._reply = reply
        self._stream: CallStream | None = None
        self._unyielded = 0
        self._cancelled: anyio.Event | None = None

    def join(self, session: Session) -> LightConnection:
        self.session = session
        if session.facts.version >= "2025-11-25":  # older clients do not come back for the rest
            self.message_metadata.close_sse_stream = self._disconnect
            self.message_metadata.close_standalone_sse_stream = self._disconnect_standalone
        connection = session.connection or LightConnection(
            session.facts, Standalone(self._inbound.worker, session), session.id
        )
        if self._inbound.worker.settings.profile == "sticky":
            session.connection = connection
        return connection

    def alone(self, facts: Facts) -> LightConnection:
        return LightConnection(facts, NOWHERE[self._inbound.modern])

    async def release(self, connection: LightConnection) -> None:
        if self.session is None or self.session.connection is None:
            await connection.close()

    def close(self) -> None:
        self.is_closed = True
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
        return self.session is not None and self._is_heard

    @property
    def _is_heard(self) -> bool:
        reply = self._reply
        return not self.is_closed and reply is not None and reply.accepts.sse and bool(reply.is_open or self._stream)

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        if self.session is None:
            return await NOWHERE[self._inbound.modern].send_raw_request(method, params)
        if not self._is_heard:
            raise no_back_channel(method, "this call's response is closed, or the client does not accept SSE")
        return await self.ask(self.session.id, self._emit, method, params, opts)

    async def ask(
        self, session_id: str, emit: Emit, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None
    ) -> dict[str, Any]:
        worker = self._inbound.worker
        assert worker.sessions is not None
        self.open_questions += 1
        try:
            return await worker.questions.ask(worker.sessions, session_id, emit, method, params, opts or {})
        finally:
            self.open_questions -= 1

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None) -> None:
        if self._is_heard and is_wanted(self.session, method, params):
            await self._emit(wire.outgoing(method, params))

    async def progress(self, progress: float, total: float | None = None, message: str | None = None) -> None:
        if (token := self.progress_token) is not None:
            params = {"progressToken": token, "progress": progress, "total": total, "message": message}
            await self.notify("notifications/progress", {k: v for k, v in params.items() if v is not None})

    async def heartbeat(self) -> None:
        assert self._reply is not None
        if self._stream:
            self._stream.add(b"", is_spare=self._reply.is_open)
        elif self._is_heard and (priming := self._begin()):
            await self._reply.write(priming)
        await self._reply.heartbeat()

    async def answer(self, status: int, member: bytes) -> None:
        """The first answer counts."""
        if self.is_closed:
            return
        assert self._reply is not None
        self.is_closed = True
        body = wire.response(self.request_id, member)
        event_id = self._stream.add(body, is_spare=self._reply.is_open, is_last=True) if self._stream else ""
        await self._reply.finish(status, body, event_id)

    def _begin(self) -> bytes:
        """In a session, starts the stream's log, and returns the priming event."""
        worker = self._inbound.worker
        if self._stream or self.session is None or worker.sessions is None or self.request_id is None:
            return b""
        self._stream = CallStream(worker.sessions, self.session.id, next(worker.names), self.request_id)
        return priming_frame(self._stream.add(b"", is_spare=True), self.session.facts.version)

    async def _emit(self, payload: bytes, question: str = "") -> None:
        if self.is_closed or self._reply is None:
            return
        priming = self._begin()
        event_id = self._stream.add(payload, is_spare=self._reply.is_open, question=question) if self._stream else ""
        await self._reply.write(priming + frame(payload, event_id))
        self._unyielded += len(payload)
        if self._unyielded > YIELD_BYTES:
            self._unyielded = 0
            await asyncio.sleep(0)
            if self._stream:
                await asyncio.wait([self._stream.logged])

    async def _disconnect(self) -> None:
        if self._is_heard and self._reply:
            await self._reply.write(self._begin(), is_last=True)

    async def _disconnect_standalone(self) -> None:
        sessions = self._inbound.worker.sessions
        assert sessions is not None and self.session is not None
        await sessions.attach(self.session.id, STANDALONE, next(self._inbound.worker.names))
