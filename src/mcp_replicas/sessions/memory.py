"""Sessions in one process, for `sticky`, and the logs of their streams, within the same quotas as in Redis."""

import asyncio
import sys
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from ..hosts.connection import client_of_handshake
from ..quota import Shares
from ..settings import Settings
from ..state.backend import MemoryBackend
from .session import (
    ENTRY_OVERHEAD,
    LOG_BYTES,
    LOG_OVERHEAD,
    MAX_SUBSCRIPTIONS,
    STANDALONE,
    Event,
    LogTail,
    Session,
    SubscriptionRefusal,
    slots_for,
)
from .signals import Signals

Key = tuple[str, str]  # a session's id and a stream


# A handshake is kept parsed, and there a short JSON value such as `{}` takes many times the bytes of its text.
_BYTES_PER_VALUE = 48


@dataclass(slots=True, eq=False)
class Log:
    """A log holds the newest events of one stream. For a call's stream it also names the reader."""

    key: Key
    caller: str
    events: deque[Event] = field(default_factory=deque)
    reader: str = ""
    written_at: float = 0

    @property
    def is_finished(self) -> bool:
        return bool(self.events) and self.events[-1].is_last


class _Quota(Shares[Log]):
    """This counts the bytes that each log holds, and also knows the order in which a caller's logs are evicted."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        # By the caller and by whether the logs are delivered. Each queue has the oldest first.
        self._queues: dict[tuple[str, bool], OrderedDict[Log, None]] = {}

    def remove(self, log: Log) -> None:
        super().remove(log)
        self._dequeue(log)

    def enqueue(self, log: Log, *, is_delivered: bool) -> None:
        self._dequeue(log)
        if log in self._amounts:
            self._queues.setdefault((log.caller, is_delivered), OrderedDict())[log] = None

    def next_to_evict(self, caller: str, *, only_delivered: bool) -> Log | None:
        queue = self._queues.get((caller, True))
        if not (queue or only_delivered):
            queue = self._queues.get((caller, False))
        return next(iter(queue)) if queue else None

    def _dequeue(self, log: Log) -> None:
        for key in (log.caller, True), (log.caller, False):
            queue = self._queues.get(key)
            if queue and log in queue:
                del queue[log]
                if not queue:
                    del self._queues[key]


class MemoryLogs:
    """This holds the logs of all streams in a process, each until `drop` or `expire` ends it or it is evicted.

    A call's last event counts against one quota, and all other events against another. A caller that has no room
    loses its own oldest logs, and never another caller's. If that is not enough, its new event is dropped.
    """

    def __init__(self, limit: int) -> None:
        self._logs: OrderedDict[Key, Log] = OrderedDict()  # in order of the last write
        self._events = _Quota(limit)
        self._results = _Quota(limit)

    def get(self, key: Key) -> Log | None:
        return self._logs.get(key)

    def append(self, key: Key, caller: str, event: Event, *, is_delivered: bool) -> None:
        if log := self._logs.get(key):
            while log.events and log.events[0].offset < event.offset - LOG_BYTES:
                self._events.add(log, -_size_of(log.events.popleft()))
        quota = self._results if event.is_last else self._events
        if self._make_room(quota, caller, self._amount_for(key, event), is_delivered):
            amount = self._amount_for(key, event)  # making room may have evicted this log itself
            log = self._touch(key, caller)
            log.events.append(event)
            quota.add(log, amount)
            quota.enqueue(log, is_delivered=is_delivered)
        elif event.is_last:
            self.drop(key)
        elif key[1] != STANDALONE:
            self._touch(key, caller)  # even an empty log shows that the call runs

    def mark_delivered(self, log: Log) -> None:
        """The client now has all of it."""
        self._events.enqueue(log, is_delivered=True)
        self._results.enqueue(log, is_delivered=True)

    def drop(self, key: Key) -> None:
        if log := self._logs.pop(key, None):
            self._events.remove(log)
            self._results.remove(log)

    def expire(self, written_before: float) -> None:
        while self._logs and next(iter(self._logs.values())).written_at < written_before:
            self.drop(next(iter(self._logs)))

    def _amount_for(self, key: Key, event: Event) -> int:
        """The logs of running calls are few, so a call's log is charged for its overhead only when the call ends."""
        if event.is_last or (key[1] == STANDALONE and key not in self._logs):
            return _size_of(event) + LOG_OVERHEAD
        return _size_of(event)

    def _touch(self, key: Key, caller: str) -> Log:
        log = self._logs.get(key) or Log(key, caller)
        log.written_at = monotonic()
        self._logs[key] = log
        self._logs.move_to_end(key)
        return log

    def _make_room(self, quota: _Quota, caller: str, amount: int, is_delivered: bool) -> bool:
        while not quota.has_room(caller, amount):
            log = quota.next_to_evict(caller, only_delivered=is_delivered)
            if log is None or not quota.could_make_room(caller, amount):
                return False
            if quota is self._results or log.key[1] == STANDALONE:
                self.drop(log.key)
            else:
                log.events = deque([log.events[-1]] if log.is_finished else [])
                self._events.remove(log)
        return True


def _size_of(event: Event) -> int:
    return len(event.payload) + ENTRY_OVERHEAD


@dataclass(slots=True, eq=False)
class _StoredSession:
    """This is all that the store has of a session, but for its logs. The last four fields are its GET stream's."""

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

    def __init__(self, settings: Settings, signals: Signals) -> None:
        self._settings = settings
        self._signals = signals
        self._sessions: OrderedDict[str, _StoredSession] = OrderedDict()  # in order of last use
        self._slots: Shares[_StoredSession] = Shares(settings.max_sessions)
        self._logs = MemoryLogs(settings.record_bytes)
        # For each session, its open requests to the client, and the stream and event of those that have been sent.
        self._server_requests: dict[str, dict[str, tuple[str, Event] | None]] = {}
        self._done = asyncio.get_running_loop().create_future()
        self._done.set_result(None)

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
            self._logs.drop((id, STANDALONE))
            await self._signals.broadcast("end", id)
            if stored.session.connection:
                await stored.session.connection.close()

    async def expire_idle(self) -> int:
        while self._sessions and self._is_idle(next(iter(self._sessions.values()))):
            await self.delete(next(iter(self._sessions)))
        self._logs.expire(monotonic() - self._settings.record_seconds)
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

    async def open_server_request(self, id: str, server_request: str, size: int, wants_progress: bool) -> bool:
        """There is always room, since the handler that asks holds the request in this process anyway."""
        self._server_requests.setdefault(id, {})[server_request] = None
        return True

    def close_server_request(self, id: str, server_request: str) -> None:
        requests = self._server_requests.get(id, {})
        requests.pop(server_request, None)
        if not requests:
            self._server_requests.pop(id, None)

    async def append_standalone(self, id: str, payload: bytes, server_request: str = "") -> None:
        if stored := self._sessions.get(id):
            stored.written += len(payload) + ENTRY_OVERHEAD
            event = Event(stored.written, payload)
            self.append(id, STANDALONE, event, is_delivered=False, server_request=server_request)
        await asyncio.sleep(0)  # lets the reader keep up with a tool that posts in a loop

    def append(
        self, id: str, stream: str, event: Event, *, is_delivered: bool, server_request: str = ""
    ) -> "asyncio.Future[Any]":
        if stored := self._sessions.get(id):
            if server_request in self._server_requests.get(id, ()):
                self._server_requests[id][server_request] = stream, event
            reader_holder = stored if stream == STANDALONE else self._logs.get((id, stream))
            if reader_holder:
                self._wake(id, reader_holder.reader)
            self._logs.append((id, stream), stored.caller, event, is_delivered=is_delivered)
        return self._done

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        stored = self._sessions.get(id)
        reader_holder = stored if stream == STANDALONE else self._logs.get((id, stream))
        if reader_holder:
            self._wake(id, reader_holder.reader)
            reader_holder.reader = reader
        if stored is None or stream != STANDALONE:
            return 0, ""
        saved_position, stored.saved_position = stored.saved_position, ""
        return stored.read, saved_position

    async def read(self, id: str, stream: str, reader: str, after: int) -> LogTail | None:
        stored, log = self._sessions.get(id), self._logs.get((id, stream))
        reader_holder = stored if stream == STANDALONE else log
        if stored is None or (reader_holder and reader_holder.reader not in ("", reader)):
            return None
        if stream == STANDALONE:
            stored.read = stored.written
        sent_requests = filter(None, self._server_requests.get(id, {}).values())
        events = {event for its_stream, event in sent_requests if its_stream == stream}
        if log:
            events.update(event for event in log.events if event.offset > after)
            if log.is_finished:
                self._logs.mark_delivered(log)
        news = sorted(event for event in events if event.offset > after)
        return LogTail(news, log is not None and log.is_finished, log is None, stored.subscriptions, stored.written)

    async def save_position(self, id: str, reader: str, position: str) -> None:
        stored = self._sessions.get(id)
        if stored and stored.reader == reader:
            stored.saved_position = position

    def _is_idle(self, stored: _StoredSession) -> bool:
        return monotonic() - stored.active_at > self._settings.session_idle

    def _wake(self, id: str, reader: str) -> None:
        if reader:
            self._signals.handlers["wake"](id, reader)
