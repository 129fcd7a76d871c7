"""Sessions in one process, for `sticky`."""

import asyncio
import sys
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..hosts.connection import client_of_handshake
from ..quota import Shares
from ..settings import Settings
from ..state.memory import MemoryBackend
from .memory_logs import MemoryLogs
from .session import (
    ENTRY_OVERHEAD,
    MAX_SUBSCRIPTIONS,
    STANDALONE,
    Event,
    LogTail,
    Session,
    SubscriptionRefusal,
    slots_for,
)
from .signals import Signals

# A handshake is kept parsed, and there a short JSON value such as `{}` takes many times the bytes of its text.
_BYTES_PER_VALUE = 48


@dataclass(slots=True, eq=False)
class _Record:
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
        self._records: OrderedDict[str, _Record] = OrderedDict()  # in order of last use
        self._slots: Shares[_Record] = Shares(settings.max_sessions)
        self._logs = MemoryLogs(settings.record_bytes)
        # For each session, its open requests to the client, and the stream and event of those that have been sent.
        self._client_requests: dict[str, dict[str, tuple[str, Event] | None]] = {}
        self._done = asyncio.get_running_loop().create_future()
        self._done.set_result(None)

    @property
    def count(self) -> int:
        return len(self._records)

    async def create(self, id: str, owner: str, caller: str, handshake: bytes) -> Session | None:
        values = sum(map(handshake.count, (b"{", b"[", b",")))
        size = max(len(handshake), values * _BYTES_PER_VALUE)
        if not self._slots.has_room(caller, slots_for(size)):
            return None
        session = Session(id, client_of_handshake(handshake), MemoryBackend())
        self._records[id] = record = _Record(session, owner, sys.intern(caller), size, monotonic())
        self._slots.add(record, slots_for(size))
        return session

    async def find(self, id: str, owner: str, *, is_activity: bool = True) -> Session | None:
        record = self._records.get(id)
        if record is None or record.owner != owner or self._is_idle(record):
            return None
        if is_activity:
            record.active_at = monotonic()
            self._records.move_to_end(id)
        return record.session

    async def delete(self, id: str) -> None:
        if record := self._records.pop(id, None):
            self._slots.remove(record)
            self._logs.drop((id, STANDALONE))
            await self._signals.broadcast("end", id)
            if record.session.connection:
                await record.session.connection.close()

    async def expire_idle(self) -> int:
        while self._records and self._is_idle(next(iter(self._records.values()))):
            await self.delete(next(iter(self._records)))
        self._logs.expire(monotonic() - self._settings.record_seconds)
        return self.count

    async def close(self) -> None:
        for id in list(self._records):
            await self.delete(id)

    async def set_log_level(self, id: str, level: str) -> None:
        if record := self._records.get(id):
            record.session.log_level = level

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> SubscriptionRefusal | None:
        record = self._records.get(id)
        if record is None or subscribed == (uri in record.subscriptions):
            return None
        if subscribed and len(record.subscriptions) >= MAX_SUBSCRIPTIONS:
            return SubscriptionRefusal.TOO_MANY
        uri_size = len(uri) * (1 if uri.isascii() else 4) + ENTRY_OVERHEAD
        size = record.size + (uri_size if subscribed else -uri_size)
        growth = slots_for(size) - slots_for(record.size)
        if growth > 0 and not self._slots.has_room(record.caller, growth):
            return SubscriptionRefusal.NO_ROOM
        self._slots.add(record, growth)
        record.size = size
        record.subscriptions ^= {uri}
        self._wake(id, record.reader)
        return None

    async def open_client_request(self, id: str, client_request: str, size: int, wants_progress: bool) -> bool:
        """There is always room, since the handler that asks holds the request in this process anyway."""
        self._client_requests.setdefault(id, {})[client_request] = None
        return True

    def close_client_request(self, id: str, client_request: str) -> None:
        requests = self._client_requests.get(id, {})
        requests.pop(client_request, None)
        if not requests:
            self._client_requests.pop(id, None)

    async def append_standalone(self, id: str, payload: bytes, client_request: str = "") -> None:
        if record := self._records.get(id):
            record.written += len(payload) + ENTRY_OVERHEAD
            event = Event(record.written, payload)
            self.append(id, STANDALONE, event, is_delivered=False, client_request=client_request)
        await asyncio.sleep(0)  # lets the reader keep up with a tool that posts in a loop

    def append(
        self, id: str, stream: str, event: Event, *, is_delivered: bool, client_request: str = ""
    ) -> "asyncio.Future[Any]":
        if record := self._records.get(id):
            if client_request in self._client_requests.get(id, ()):
                self._client_requests[id][client_request] = stream, event
            reader_holder = record if stream == STANDALONE else self._logs.get((id, stream))
            if reader_holder:
                self._wake(id, reader_holder.reader)
            self._logs.append((id, stream), record.caller, event, is_delivered=is_delivered)
        return self._done

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        record = self._records.get(id)
        reader_holder = record if stream == STANDALONE else self._logs.get((id, stream))
        if reader_holder:
            self._wake(id, reader_holder.reader)
            reader_holder.reader = reader
        if record is None or stream != STANDALONE:
            return 0, ""
        saved_position, record.saved_position = record.saved_position, ""
        return record.read, saved_position

    async def read(self, id: str, stream: str, reader: str, after: int) -> LogTail | None:
        record, log = self._records.get(id), self._logs.get((id, stream))
        reader_holder = record if stream == STANDALONE else log
        if record is None or (reader_holder and reader_holder.reader not in ("", reader)):
            return None
        if stream == STANDALONE:
            record.read = record.written
        sent_requests = filter(None, self._client_requests.get(id, {}).values())
        events = {event for its_stream, event in sent_requests if its_stream == stream}
        if log:
            events.update(event for event in log.events if event.offset > after)
            if log.is_finished:
                self._logs.mark_delivered(log)
        news = sorted(event for event in events if event.offset > after)
        return LogTail(news, log is not None and log.is_finished, log is None, record.subscriptions, record.written)

    async def save_position(self, id: str, reader: str, position: str) -> None:
        record = self._records.get(id)
        if record and record.reader == reader:
            record.saved_position = position

    def _is_idle(self, record: _Record) -> bool:
        return monotonic() - record.active_at > self._settings.session_idle

    def _wake(self, id: str, reader: str) -> None:
        if reader:
            self._signals.handlers["wake"](id, reader)
