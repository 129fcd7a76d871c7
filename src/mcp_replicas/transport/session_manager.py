"""Joins legacy clients' requests and streams to their sessions."""

import re
from collections.abc import Iterator
from typing import Any, Protocol

from ..sessions.session import Session, Sessions
from ..sessions.signals import Signals
from ..settings import Settings
from .cancellations import Cancellations
from .jsonrpc import Headers, Refusal
from .request import HttpRequest
from .server_requests import ServerRequests
from .stamp import StampReader

_SESSION_ID = re.compile(r"[0-9a-f]{32}")


class Reader(Protocol):
    """A reader is a GET stream that sleeps until its session's log has more, or the session ends."""

    def wake(self) -> None: ...


class SessionManager:
    """This is a worker's side of sessions, in a profile that has them.

    `store` keeps the sessions, in memory or in Redis. Since any worker may serve a session, `signals` tells this one of
    what happens elsewhere, and the manager passes that on to the calls and readers that are here. `names` gives each
    reader and request to the client a name that says which worker has it.
    """

    def __init__(
        self, settings: Settings, store: Sessions, signals: Signals, names: Iterator[str], stamps: StampReader
    ) -> None:
        self.new_id_for = stamps.session_id_for
        self.settings = settings
        self.store = store
        self.signals = signals
        self.names = names
        self.is_in_memory = settings.session_store == "memory"
        self.server_requests = ServerRequests(store, signals, names)
        self.cancellations = Cancellations(signals)
        self._readers: dict[str, dict[str, Reader]] = {}  # by session, and then by name
        signals.handlers.update({"wake": self._on_wake, "wake_all": self.wake_all, "end": self._on_end})

    async def find(self, request: HttpRequest) -> Session:
        """The session that the request names, which becomes the attempt's. Raises `Refusal`."""
        id = request.header(b"mcp-session-id")
        if not id:
            raise Refusal(400, "Bad Request: Missing session ID")
        session = await self.store.find(id, request.principal) if _SESSION_ID.fullmatch(id) else None
        if session:
            request.attempt.session_state = session.state
            return session
        # nginx forgets which replica has a session when it restarts: have it ask the others.
        may_be_elsewhere = request.is_pinned and request.attempt.is_from_balancer
        raise Refusal(404, "Session not found", headers=[(b"x-accel-redirect", b"@search")] if may_be_elsewhere else ())

    def headers_for(self, id: str) -> Headers:
        """By the second header, nginx learns which replica has a session in its memory."""
        header = (b"mcp-session-id", id.encode())
        return (header, (b"x-sticky-session", header[1])) if self.is_in_memory else (header,)

    async def check_alive(self, id: str, owner: str, *, is_activity: bool) -> None:
        """For a slow call. A session in Redis expires without a signal, so this is how the call learns of that."""
        if not await self.store.find(id, owner, is_activity=is_activity):
            self._on_end(id)

    def add_reader(self, id: str, name: str, reader: Reader) -> None:
        self._readers.setdefault(id, {})[name] = reader

    def remove_reader(self, id: str, name: str) -> None:
        del self._readers[id][name]
        if not self._readers[id]:
            del self._readers[id]

    def wake_all(self, *_: Any) -> None:
        """For when signals have been missed."""
        for readers in self._readers.values():
            for reader in readers.values():
                reader.wake()

    def _on_wake(self, id: str, name: str) -> None:
        reader = self._readers.get(id, {}).get(name)
        if reader:
            reader.wake()

    def _on_end(self, id: str, _: Any = None) -> None:
        self.cancellations.cancel_all(id)
        for reader in self._readers.get(id, {}).values():
            reader.wake()
