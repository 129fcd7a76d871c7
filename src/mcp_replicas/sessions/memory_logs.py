"""The logs of streams in one process, within the same quotas as append_event.lua keeps in Redis."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field
from time import monotonic

from ..quota import Shares
from .session import ENTRY_OVERHEAD, LOG_BYTES, LOG_OVERHEAD, STANDALONE, Event

Key = tuple[str, str]  # a session's id and a stream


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
