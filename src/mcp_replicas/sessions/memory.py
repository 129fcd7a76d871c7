"""Sessions in one process, for `sticky`, within the same quotas as in Redis."""

import asyncio
import sys
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic

from ..execution.log import ENTRY_OVERHEAD, Entry
from ..hosts.connection import client_of_handshake
from ..quota import Shares
from ..settings import Settings
from ..state.backend import MemoryBackend
from .memory_logs import MemoryLogs
from .session import (
    MAX_SUBSCRIPTIONS,
    Event,
    LogTail,
    Opening,
    ReplayStep,
    Session,
    SubscriptionRefusal,
    slots_for,
)
from .signals import Signals

# A handshake is kept parsed, and there a short JSON value such as `{}` takes many times the bytes of its text.
_BYTES_PER_VALUE = 48


@dataclass(slots=True, eq=False)
class _StoredSession:
    """This is all that the store has of a session, but for its log. The last four fields are its GET stream's."""

    session: Session
    owner: str
    caller: str
    size: int  # of the handshake and the subscriptions
    active_at: float
    subscriptions: frozenset[str] = frozenset()
    reader: str = ""
    written: int = 0
    read: int = 0
    saved_position: str = ""


class MemorySessions:
    """This store keeps `Sessions` in one process, and they end with it. Its limits are that process's own."""

    def __init__(self, settings: Settings, signals: Signals, logs: MemoryLogs) -> None:
        self._settings = settings
        self._signals = signals
        self._sessions: OrderedDict[str, _StoredSession] = OrderedDict()  # in order of last use
        self._slots: Shares[_StoredSession] = Shares(settings.max_sessions)
        self._logs = logs
        # For each session, its open requests to the client, and the event of those that are in its GET stream.
        self._server_requests: dict[str, dict[str, Event | None]] = {}

    @property
    def count(self) -> int:
        return len(self._sessions)

    async def create(self, id: str, owner: str, caller: str, handshake: bytes) -> Session | None:
        values = sum(map(handshake.count, (b"{", b"[", b",")))
        size = max(len(handshake), values * _BYTES_PER_VALUE)
        if not self._slots.has_room(caller, slots_for(size)):
            return None
        session = Session(id, client_of_handshake(handshake), MemoryBackend())
        self._sessions[id] = stored = _StoredSession(session, owner, sys.intern(caller), size, monotonic())
        self._slots.add(stored, slots_for(size))
        return session

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None:
        stored = self._sessions.get(id)
        if stored is None or stored.owner != owner or self._is_idle(stored):
            return None
        if is_activity:
            stored.active_at = monotonic()
            self._sessions.move_to_end(id)
        return stored.session

    async def delete(self, id: str) -> None:
        if stored := self._sessions.pop(id, None):
            self._slots.remove(stored)
            self._logs.drop(id)
            await self._signals.broadcast("end", id)
            if stored.session.connection:
                await stored.session.connection.close()

    async def expire_idle(self) -> int:
        while self._sessions and self._is_idle(next(iter(self._sessions.values()))):
            await self.delete(next(iter(self._sessions)))
        return self.count

    async def close(self) -> None:
        for id in list(self._sessions):
            await self.delete(id)

    async def set_log_level(self, id: str, level: str) -> None:
        if stored := self._sessions.get(id):
            stored.session.log_level = level

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> SubscriptionRefusal | None:
        stored = self._sessions.get(id)
        if stored is None or subscribed == (uri in stored.subscriptions):
            return None
        if subscribed and len(stored.subscriptions) >= MAX_SUBSCRIPTIONS:
            return SubscriptionRefusal.TOO_MANY
        uri_size = len(uri) * (1 if uri.isascii() else 4) + ENTRY_OVERHEAD
        size = stored.size + (uri_size if subscribed else -uri_size)
        growth = slots_for(size) - slots_for(stored.size)
        if growth > 0 and not self._slots.has_room(stored.caller, growth):
            return SubscriptionRefusal.NO_ROOM
        self._slots.add(stored, growth)
        stored.size = size
        stored.subscriptions ^= {uri}
        self._wake(id, stored.reader)
        return None

    async def open_server_request(
        self, id: str, server_request: str, size: int, wants_progress: bool, step: ReplayStep | None
    ) -> Opening:
        """There is always room, since the handler that asks holds the request in this process anyway."""
        self._server_requests.setdefault(id, {})[server_request] = None
        return Opening("opened")

    def close_server_request(self, id: str, server_request: str) -> None:
        requests = self._server_requests.get(id, {})
        requests.pop(server_request, None)
        if not requests:
            self._server_requests.pop(id, None)

    async def append(self, id: str, payload: bytes, server_request: str = "") -> None:
        if stored := self._sessions.get(id):
            stored.written += len(payload) + ENTRY_OVERHEAD
            if server_request in self._server_requests.get(id, ()):
                self._server_requests[id][server_request] = Event(stored.written, payload)
            self._logs.add_events(id, stored.caller, [Entry(stored.written, "event", payload)], is_sent=False)
            self._wake(id, stored.reader)
        await asyncio.sleep(0)  # lets the reader keep up with a tool that posts in a loop

    async def attach(self, id: str, reader: str) -> tuple[int, str]:
        stored = self._sessions.get(id)
        if stored is None:
            return 0, ""
        self._wake(id, stored.reader)
        stored.reader = reader
        saved_position, stored.saved_position = stored.saved_position, ""
        return stored.read, saved_position

    async def read(self, id: str, reader: str, after: int) -> LogTail | None:
        stored = self._sessions.get(id)
        if stored is None or stored.reader not in ("", reader):
            return None
        stored.read = stored.written
        events = {Event(entry.offset, entry.payload) for entry in self._logs.entries(id, after)}
        events.update(event for event in self._server_requests.get(id, {}).values() if event and event.offset > after)
        return LogTail(sorted(events), stored.subscriptions, stored.written)

    async def save_position(self, id: str, reader: str, position: str) -> None:
        stored = self._sessions.get(id)
        if stored and stored.reader == reader:
            stored.saved_position = position

    def _is_idle(self, stored: _StoredSession) -> bool:
        return monotonic() - stored.active_at > self._settings.session_idle

    def _wake(self, id: str, reader: str) -> None:
        if reader:
            self._signals.handlers["wake"](id, reader)
