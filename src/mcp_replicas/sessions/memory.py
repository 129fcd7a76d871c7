"""Sessions in one process, for `sticky`."""

import asyncio
from collections import OrderedDict, deque
from dataclasses import dataclass, field
from time import monotonic
from typing import Any

from ..settings import Settings
from ..state.memory import MemoryBackend
from . import facts
from .session import ENTRY_OVERHEAD, LOG_BYTES, MAX_SUBSCRIPTIONS, STANDALONE, Event, Page, Session
from .signals import Signals


@dataclass(slots=True)
class _Record:
    session: Session
    owner: str
    active_at: float
    subscriptions: frozenset[str] = frozenset()
    reader: str = ""
    written: int = 0
    read: int = 0
    parked: str = ""


@dataclass(slots=True)
class _Log:
    events: deque[Event] = field(default_factory=deque)
    size: int = 0
    reader: str = ""
    written_at: float = 0


class MemorySessions:
    def __init__(self, settings: Settings, signals: Signals) -> None:
        self._settings = settings
        self._signals = signals
        # Both in order of last use, so what expires is at the front.
        self._records: OrderedDict[str, _Record] = OrderedDict()
        self._logs: OrderedDict[tuple[str, str], _Log] = OrderedDict()
        self._logged_bytes = 0
        self._done = asyncio.get_running_loop().create_future()
        self._done.set_result(None)

    @property
    def count(self) -> int:
        return len(self._records)

    async def create(self, id: str, owner: str, handshake: bytes) -> Session | None:
        if self.count >= self._settings.max_sessions:
            return None
        session = Session(id, facts.of_handshake(handshake), MemoryBackend())
        self._records[id] = _Record(session, owner, monotonic())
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
            await self._signals.broadcast("end", id)
            if record.session.connection:
                await record.session.connection.close()

    async def sweep(self) -> int:
        while self._records and self._is_idle(oldest := next(iter(self._records.values()))):
            await self.delete(oldest.session.id)
        self._drop_logs(monotonic() - self._settings.record_seconds)
        return self.count

    async def close(self) -> None:
        for id in list(self._records):
            await self.delete(id)

    async def set_log_level(self, id: str, level: str) -> None:
        if record := self._records.get(id):
            record.session.log_level = level

    async def set_subscribed(self, id: str, uri: str, subscribed: bool) -> bool:
        if record := self._records.get(id):
            wanted = record.subscriptions | {uri} if subscribed else record.subscriptions - {uri}
            if len(wanted) > MAX_SUBSCRIPTIONS:
                return False
            record.subscriptions = wanted
            self._wake(id, record.reader)
        return True

    async def post(self, id: str, payload: bytes) -> None:
        if record := self._records.get(id):
            record.written += len(payload) + ENTRY_OVERHEAD
            self.log(id, STANDALONE, Event(record.written, payload), is_spare=False)
            self._wake(id, record.reader)
        await asyncio.sleep(0)  # lets the reader keep up with a tool that posts in a loop

    def log(self, id: str, stream: str, event: Event, *, is_spare: bool) -> "asyncio.Future[Any]":
        log = self._logs.setdefault((id, stream), _Log())
        self._logs.move_to_end((id, stream))
        log.written_at = monotonic()
        log.events.append(event)
        growth = len(event.payload) + ENTRY_OVERHEAD
        while log.events[0].offset < event.offset - LOG_BYTES:
            growth -= len(log.events.popleft().payload) + ENTRY_OVERHEAD
        log.size += growth
        self._logged_bytes += growth
        self._drop_logs(0)
        self._wake(id, log.reader)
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
        if record is None or (place and place.reader != reader):
            return None
        if stream == STANDALONE:
            record.read = record.written
        if log is None:
            return Page((), False, True, record.subscriptions, record.written)
        events = [event for event in log.events if event.offset > after]
        return Page(events, log.events[-1].is_last, False, record.subscriptions, record.written)

    async def park(self, id: str, reader: str, position: str) -> None:
        if (record := self._records.get(id)) and record.reader == reader:
            record.parked = position

    def _is_idle(self, record: _Record) -> bool:
        return monotonic() - record.active_at > self._settings.session_idle

    def _drop_logs(self, written_before: float) -> None:
        while self._logs and (
            self._logged_bytes > self._settings.record_bytes
            or next(iter(self._logs.values())).written_at < written_before
        ):
            self._logged_bytes -= self._logs.popitem(last=False)[1].size

    def _wake(self, id: str, reader: str) -> None:
        if reader:
            self._signals.handlers["wake"](id, reader)
