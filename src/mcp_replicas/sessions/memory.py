"""Sessions in one process, for `sticky`."""

import asyncio
import sys
from collections import OrderedDict
from dataclasses import dataclass
from time import monotonic
from typing import Any

from ..hosts.connection import client_of_handshake
from ..settings import Settings
from ..state.memory import MemoryBackend
from .charges import Charges
from .memory_logs import MemoryLogs
from .session import ENTRY_OVERHEAD, MAX_SUBSCRIPTIONS, STANDALONE, Event, Page, Session, SubscriptionRefusal, weight_of
from .signals import Signals

# A handshake is kept parsed, and there a short JSON value such as `{}` takes many times the bytes of its text.
_BYTES_PER_VALUE = 48


@dataclass(slots=True)
class _Record:
    session: Session
    owner: str
    caller: str
    size: int  # of the handshake and the subscriptions
    active_at: float
    subscriptions: frozenset[str] = frozenset()
    reader: str = ""
    written: int = 0
    read: int = 0
    parked: str = ""


class MemorySessions:
    def __init__(self, settings: Settings, signals: Signals) -> None:
        self._settings = settings
        self._signals = signals
        self._records: OrderedDict[str, _Record] = OrderedDict()  # in order of last use
        self._weights = Charges(settings.max_sessions)
        self._logs = MemoryLogs(settings.record_bytes)
        # For each session, its open questions, and the stream and event of those that have been sent.
        self._questions: dict[str, dict[str, tuple[str, Event] | None]] = {}
        self._done = asyncio.get_running_loop().create_future()
        self._done.set_result(None)

    @property
    def count(self) -> int:
        return len(self._records)

    async def create(self, id: str, owner: str, caller: str, handshake: bytes) -> Session | None:
        values = sum(map(handshake.count, (b"{", b"[", b",")))
        size = max(len(handshake), values * _BYTES_PER_VALUE)
        if not self._weights.has_room(caller, weight_of(size)):
            return None
        session = Session(id, client_of_handshake(handshake), MemoryBackend())
        self._records[id] = _Record(session, owner, sys.intern(caller), size, monotonic())
        self._weights.add(caller, weight_of(size))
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
            self._weights.add(record.caller, -weight_of(record.size))
            self._logs.drop((id, STANDALONE))
            await self._signals.broadcast("end", id)
            if record.session.connection:
                await record.session.connection.close()

    async def sweep(self) -> int:
        while self._records and self._is_idle(oldest := next(iter(self._records.values()))):
            await self.delete(oldest.session.id)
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
        growth = weight_of(size) - weight_of(record.size)
        if growth > 0 and not self._weights.has_room(record.caller, growth):
            return SubscriptionRefusal.NO_ROOM
        self._weights.add(record.caller, growth)
        record.size = size
        record.subscriptions ^= {uri}
        self._wake(id, record.reader)
        return None

    async def open_question(self, id: str, question: str, size: int, *, wants_progress: bool) -> bool:
        """There is always room, since the handler that asks holds the question in this process anyway."""
        self._questions.setdefault(id, {})[question] = None
        return True

    def close_question(self, id: str, question: str) -> None:
        questions = self._questions.get(id, {})
        questions.pop(question, None)
        if not questions:
            self._questions.pop(id, None)

    async def post(self, id: str, payload: bytes, question: str = "") -> None:
        if record := self._records.get(id):
            record.written += len(payload) + ENTRY_OVERHEAD
            self.log(id, STANDALONE, Event(record.written, payload), is_spare=False, question=question)
        await asyncio.sleep(0)  # lets the reader keep up with a tool that posts in a loop

    def log(self, id: str, stream: str, event: Event, *, is_spare: bool, question: str = "") -> "asyncio.Future[Any]":
        if record := self._records.get(id):
            if question in self._questions.get(id, ()):
                self._questions[id][question] = stream, event
            if place := record if stream == STANDALONE else self._logs.get((id, stream)):
                self._wake(id, place.reader)
            self._logs.append((id, stream), record.caller, event, is_spare=is_spare)
        return self._done

    async def attach(self, id: str, stream: str, reader: str) -> tuple[int, str]:
        record = self._records.get(id)
        if place := record if stream == STANDALONE else self._logs.get((id, stream)):
            self._wake(id, place.reader)
            place.reader = reader
        if record is None or stream != STANDALONE:
            return 0, ""
        parked, record.parked = record.parked, ""
        return record.read, parked

    async def read(self, id: str, stream: str, reader: str, after: int) -> Page | None:
        record, log = self._records.get(id), self._logs.get((id, stream))
        place = record if stream == STANDALONE else log
        if record is None or (place and place.reader not in ("", reader)):
            return None
        if stream == STANDALONE:
            record.read = record.written
        events = {sent[1] for sent in self._questions.get(id, {}).values() if sent and sent[0] == stream}
        if log:
            events.update(event for event in log.events if event.offset > after)
            if log.is_finished:
                self._logs.mark_spare(log)
        news = sorted(event for event in events if event.offset > after)
        return Page(news, log is not None and log.is_finished, log is None, record.subscriptions, record.written)

    async def park(self, id: str, reader: str, position: str) -> None:
        if (record := self._records.get(id)) and record.reader == reader:
            record.parked = position

    def _is_idle(self, record: _Record) -> bool:
        return monotonic() - record.active_at > self._settings.session_idle

    def _wake(self, id: str, reader: str) -> None:
        if reader:
            self._signals.handlers["wake"](id, reader)
