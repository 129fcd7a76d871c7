"""Where a message goes that a handler sends to its connection, and not on its own request's response."""

import contextlib
from collections.abc import Mapping
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any, get_args

from mcp.shared.dispatcher import CallOptions
from mcp.shared.exceptions import NoBackChannelError
from mcp_types import LoggingLevel

from ..outcomes import Unavailable
from ..server.worker import Worker
from ..sessions.session import Session
from . import wire

if TYPE_CHECKING:
    from .channel import Channel

_SEVERITY = {level: rank for rank, level in enumerate(get_args(LoggingLevel))}

current_channel: ContextVar["Channel | None"] = ContextVar("current_channel", default=None)


class Standalone:
    __slots__ = ("_session", "_worker")

    def __init__(self, worker: Worker, session: Session) -> None:
        self._worker = worker
        self._session = session

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        channel, id = current_channel.get(), self._session.id
        if channel is None or channel.session is None or channel.session.id != id:
            assert self._worker.sessions is not None
            return await self._worker.questions.ask(self._worker.sessions, id, self._post, method, params, opts or {})
        # On the asking call's own response where possible: many clients never open a GET stream.
        if channel.can_send_request:
            return await channel.send_raw_request(method, params, opts)
        return await channel.ask(id, self._post, method, params, opts)

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None) -> None:
        if is_wanted(self._session, method, params):
            with contextlib.suppress(Unavailable):  # the SDK promises that notifying never raises
                await self._post(wire.outgoing(method, params))

    async def _post(self, payload: bytes, question: str = "") -> None:
        assert self._worker.sessions is not None
        await self._worker.sessions.post(self._session.id, payload, question)


class _Nowhere:
    def __init__(self, why: str) -> None:
        self._why = why

    async def send_raw_request(
        self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None
    ) -> dict[str, Any]:
        raise no_back_channel(method, self._why)

    async def notify(self, method: str, params: Mapping[str, Any] | None, opts: CallOptions | None = None) -> None:
        """Dropped, as under the SDK's transport."""


# By whether the request is modern.
NOWHERE = {
    True: _Nowhere(""),
    False: _Nowhere("a client on this protocol version needs a session for that: run the `shared` profile"),
}


def no_back_channel(method: str, why: str) -> NoBackChannelError:
    error = NoBackChannelError(method)
    if why:
        error.error.message = f"Cannot send {method!r}: {why}"
    return error


def is_wanted(session: Session | None, method: str, params: Mapping[str, Any] | None) -> bool:
    if method != "notifications/message" or session is None or not session.log_level:
        return True
    return _SEVERITY.get((params or {}).get("level"), len(_SEVERITY)) >= _SEVERITY[session.log_level]
