"""What a session's GET streams share."""

import abc
from time import monotonic

from ...outcomes import Unavailable
from ...sessions.session import Session
from ..admission import Admission
from ..request import HttpRequest
from ..response import ResponseWriter
from ..session_manager import SessionManager
from ..timers import DisconnectWatcher, spawn

POLL_SECONDS = 0.5


class StreamReader(abc.ABC):
    """A reader is the response to a GET in a session, which sends what a stream's log holds.

    A stream has one reader, so this ends when the client opens the stream again, on any worker. It also ends with its
    session, and it keeps the session alive until then.
    """

    def __init__(self, request: HttpRequest, sessions: SessionManager, session: Session) -> None:
        self.caller = request.attempt.caller
        self._request = request
        self._sessions = sessions
        self._session = session
        self._name = next(sessions.names)
        self._response = ResponseWriter(request.send, request.accepts)
        self._response.headers = sessions.headers_for(session.id)
        self._kept_alive_at = monotonic()

    async def serve(self, admission: Admission) -> None:
        admission.streams.add(self)
        self._sessions.add_reader(self._session.id, self._name, self)
        if admission.is_draining:
            self.end()
        interval = self._sessions.settings.heartbeat
        watcher = DisconnectWatcher(interval, self._on_beat, self._request.receive, self._on_disconnect)
        try:
            await self._follow()
        except Unavailable:
            if not self._response.has_begun:
                raise
        finally:
            watcher.stop()
            admission.streams.remove(self)
            self._sessions.remove_reader(self._session.id, self._name)
        await self._response.write(b"", is_last=True)

    @abc.abstractmethod
    async def _follow(self) -> None:
        """Sends events until the stream is to end."""

    @abc.abstractmethod
    def wake(self) -> None:
        """The session may have news, or have ended, or be due to be kept alive."""

    @abc.abstractmethod
    def end(self) -> None: ...

    def _on_disconnect(self) -> None:
        self._response.is_open = False
        self.end()

    def _on_beat(self) -> None:
        spawn(self._response.heartbeat())
        if self._is_keep_alive_due():
            self.wake()

    def _is_keep_alive_due(self) -> bool:
        return monotonic() - self._kept_alive_at > self._sessions.settings.session_idle / 4

    async def _keep_session_alive(self) -> bool:
        """Returns whether it is."""
        session = await self._sessions.store.find(self._session.id, self._request.principal)
        self._kept_alive_at = monotonic()
        return session is not None
