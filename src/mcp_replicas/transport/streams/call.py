"""A call's stream in a session. Each event is also logged, so that a client can resume the stream on any worker."""

import asyncio
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from time import monotonic
from typing import Any

from mcp.shared.dispatcher import as_request_id
from mcp_types import RequestId
from pydantic_core import from_json, to_json

from ...execution.claims import ORPHAN_GRACE
from ...outcomes import OutcomeUnknown
from ...sessions.session import ENTRY_OVERHEAD, Event, Session
from .. import jsonrpc
from ..request import HttpRequest
from ..response import priming_event, sse_event
from ..session_manager import SessionManager
from .reader import POLL_SECONDS, StreamReader

# <worker>.<number>.<request id> is the stream's name, and the event's offset follows. The request's id is in there so
# that a stream whose worker and log are both gone can still end with an error that the client can match to its call.
EVENT_ID = re.compile(r"(?P<stream>[0-9a-f]{16}\.\d{1,20}\.(?P<request>[\w=-]{0,200}))\.(?P<offset>\d{1,15})", re.ASCII)


def _decode_request_id(encoded: str) -> RequestId | None:
    try:
        return as_request_id(from_json(urlsafe_b64decode(encoded)))
    except ValueError:
        return None


class CallLog:
    """This writes a call's events to its session's store. `last_write` is done once the store has them all."""

    __slots__ = ("_name", "_offset", "_session_id", "_store", "last_write")

    def __init__(self, sessions: SessionManager, session_id: str, request_id: RequestId) -> None:
        encoded = urlsafe_b64encode(to_json(request_id)).decode()
        self._name = f"{next(sessions.names)}.{encoded if len(encoded) <= 200 else ''}"
        self._store = sessions.store
        self._session_id = session_id
        self._offset = 0
        self.last_write: asyncio.Future[Any]

    def add(self, payload: bytes, *, is_delivered: bool, is_last: bool = False, server_request: str = "") -> str:
        """Returns the event's id. An empty payload only starts the log or keeps it alive."""
        self._offset += len(payload) + ENTRY_OVERHEAD
        event = Event(self._offset, payload, is_last)
        self.last_write = self._store.append(
            self._session_id, self._name, event, is_delivered=is_delivered, server_request=server_request
        )
        return f"{self._name}.{self._offset}"


class ResumedCallStream(StreamReader):
    """This sends the rest of a call's stream from its log. If no result will come, it sends "outcome unknown"."""

    def __init__(
        self, request: HttpRequest, sessions: SessionManager, session: Session, last_event: re.Match[str]
    ) -> None:
        super().__init__(request, sessions, session, last_event["stream"])
        self._last_event = last_event
        self._offset = int(last_event["offset"])

    async def _follow(self) -> None:
        await self._sessions.store.attach(self._session.id, self._stream, self._name)
        await self._response.write(priming_event(self._last_event.string, self._session.client.version))
        cause = await self._relay()
        if cause:
            request_id = _decode_request_id(self._last_event["request"])
            error = jsonrpc.error_member(OutcomeUnknown(cause).error)
            await self._response.write(sse_event(jsonrpc.response(request_id, error)))

    async def _relay(self) -> str | None:
        """Returns why the call's result will never come, if it will not."""
        last_alive = monotonic()
        while tail := await self._read():
            for event in tail.events:
                self._offset = event.offset
                if event.payload:
                    await self._response.write(sse_event(event.payload, f"{self._stream}.{event.offset}"))
                elif event.is_last:  # release 0.1 logged this in the place of a result that it had no room for
                    return "the call ran, but the rest of its stream was not kept (MCP_REPLICAS_RECORD_BYTES)"
            if tail.is_finished:
                return None
            if not tail.is_orphaned:
                last_alive = monotonic()
            elif monotonic() > last_alive + ORPHAN_GRACE:
                return (
                    "the replica that ran this call died, or the call's stream is no longer kept "
                    "(MCP_REPLICAS_RECORD_SECONDS, MCP_REPLICAS_RECORD_BYTES)"
                )
            poll = asyncio.get_running_loop().call_later(POLL_SECONDS, self.wake)  # a dead worker sends no signal
            await self._wait()
            poll.cancel()
        return None
