"""The logs of streams in one process, within the same quotas as in Redis (scripts/shared/logs.lua)."""

from collections import OrderedDict, deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from time import monotonic

from ..execution.attempt import Attempt
from ..execution.log import (
    ENTRY_OVERHEAD,
    LOG_BYTES,
    LOG_OVERHEAD,
    Certainty,
    Entry,
    LogUse,
    Place,
    Receipt,
    State,
    Tail,
)
from ..quota import Shares
from ..settings import Settings


@dataclass(slots=True, eq=False)
class _Log:
    """A log holds the newest events of one stream, or the pieces of one result."""

    name: str
    caller: str
    entries: deque[Entry] = field(default_factory=deque)
    written_at: float = 0


class _Quota(Shares[_Log]):
    """This counts the bytes that each log holds, and also knows the order in which a caller's logs are evicted."""

    def __init__(self, limit: int) -> None:
        super().__init__(limit)
        # By the caller and by whether the client has been sent the logs. Each queue has the oldest first.
        self._queues: dict[tuple[str, bool], OrderedDict[_Log, None]] = {}

    def remove(self, log: _Log) -> None:
        super().remove(log)
        self._dequeue(log)

    def enqueue(self, log: _Log, *, is_sent: bool) -> None:
        self._dequeue(log)
        if log in self._amounts:
            self._queues.setdefault((log.caller, is_sent), OrderedDict())[log] = None

    def next_to_evict(self, caller: str, *, only_sent: bool) -> _Log | None:
        queue = self._queues.get((caller, True))
        if not (queue or only_sent):
            queue = self._queues.get((caller, False))
        return next(iter(queue)) if queue else None

    def _dequeue(self, log: _Log) -> None:
        for key in (log.caller, True), (log.caller, False):
            queue = self._queues.get(key)
            if queue and log in queue:
                del queue[log]
                if not queue:
                    del self._queues[key]


class MemoryLogs:
    """This holds logs by name, each until `drop` or `expire` ends it or it is evicted.

    Results count against one quota, and events against another. A caller that has no room loses its own oldest logs,
    and never another caller's. If that is not enough, its new entries are dropped.
    """

    def __init__(self, settings: Settings) -> None:
        self._seconds = settings.record_seconds
        self._logs: OrderedDict[str, _Log] = OrderedDict()  # in order of the last write
        self._events = _Quota(settings.record_bytes)
        self._results = _Quota(settings.record_bytes)

    def entries(self, name: str, after: int) -> list[Entry]:
        log = self._logs.get(name)
        return [entry for entry in log.entries if entry.offset > after] if log else []

    def add_events(self, name: str, caller: str, events: Sequence[Entry], *, is_sent: bool) -> None:
        log = self._logs.get(name)
        while log and log.entries and log.entries[0].offset < events[-1].offset - LOG_BYTES:
            self._events.add(log, -_size_of([log.entries.popleft()]))
        self._add(self._events, name, caller, events, is_sent)

    def add_pieces(self, name: str, caller: str, pieces: Sequence[Entry], *, is_sent: bool) -> None:
        if not self._add(self._results, name, caller, pieces, is_sent):
            self.drop(name)

    def keep_alive(self, name: str) -> None:
        if name in self._logs:
            self._logs[name].written_at = monotonic()
            self._logs.move_to_end(name)

    def mark_sent(self, name: str) -> None:
        if name in self._logs:
            self._events.enqueue(self._logs[name], is_sent=True)
            self._results.enqueue(self._logs[name], is_sent=True)

    def drop(self, name: str) -> None:
        log = self._logs.pop(name, None)
        if log:
            self._events.remove(log)
            self._results.remove(log)

    async def expire(self) -> None:
        while self._logs and next(iter(self._logs.values())).written_at < monotonic() - self._seconds:
            self.drop(next(iter(self._logs)))

    def _add(self, quota: _Quota, name: str, caller: str, entries: Sequence[Entry], is_sent: bool) -> bool:
        amount = _size_of(entries)
        while not quota.has_room(caller, amount + LOG_OVERHEAD):
            victim = quota.next_to_evict(caller, only_sent=is_sent)
            if victim is None or not quota.could_make_room(caller, amount + LOG_OVERHEAD):
                return False
            self.drop(victim.name)
        if name not in self._logs:
            self._logs[name] = _Log(name, caller)
            amount += LOG_OVERHEAD
        log = self._logs[name]
        log.entries.extend(entries)
        quota.add(log, amount)
        quota.enqueue(log, is_sent=is_sent)
        self.keep_alive(name)
        return True


def _size_of(entries: Sequence[Entry]) -> int:
    return sum(len(entry.payload) + ENTRY_OVERHEAD for entry in entries)


@dataclass(slots=True)
class _CallLog:
    """This is what is known of a call's log beside its entries. Redis has the same in the call's record."""

    session_id: str
    state: State = "running"
    result_from: int | None = None
    reader: str = ""
    written_at: float = 0
    questions: dict[int, Entry] = field(default_factory=dict)


class MemoryCallLogs:
    """This keeps `CallLogs` for a process that has no Redis. They serve only clients that resume a stream."""

    def __init__(self, settings: Settings, logs: MemoryLogs, names: Iterator[str]) -> None:
        self.sleepers: dict[str, Callable[[], None]] = {}
        self._seconds = settings.record_seconds
        self._logs = logs
        self._names = names
        self._calls: OrderedDict[str, _CallLog] = OrderedDict()  # in order of the last write

    def new_name(self) -> str:
        return next(self._names)

    async def write(
        self, attempt: Attempt, session_id: str, delivery: LogUse, progress: float, entries: Sequence[Entry]
    ) -> Receipt:
        id, is_sent = attempt.call_id, delivery == "sent"
        call = self._calls.setdefault(id, _CallLog(session_id))
        self._calls.move_to_end(id)
        call.written_at = monotonic()
        events = [entry for entry in entries if entry.kind in ("event", "question", "close")]
        pieces = [entry for entry in entries if entry.kind in ("piece", "result")]
        for entry in entries:
            if entry.kind == "question":
                call.questions[entry.offset] = entry
            elif entry.kind == "answered":
                del call.questions[entry.offset]
            elif entry.kind in ("result", "abandon"):
                call.state = "finished" if entry.kind == "result" else "abandoned"
        self._logs.keep_alive(f"events:{id}")
        if events:
            self._logs.add_events(f"events:{id}", attempt.caller, events, is_sent=is_sent)
        if pieces:
            call.result_from = pieces[0].start if call.result_from is None else call.result_from
            self._logs.add_pieces(f"result:{id}", attempt.caller, pieces, is_sent=is_sent)
        self._wake(call.reader)
        return Receipt("stored")

    async def read(self, place: Place, reader: str, after: int) -> Tail:
        id, call = place.call_id, self._calls.get(place.call_id)
        if call is None or call.session_id != place.session_id:
            return Tail("silent")
        if call.reader != reader:
            if call.reader and _number_of(call.reader) > _number_of(reader):
                return Tail("replaced")
            self._wake(call.reader)
            call.reader = reader
        questions = [entry for offset, entry in call.questions.items() if offset > after]
        events = sorted({*self._logs.entries(f"events:{id}", after), *questions})
        pieces = self._logs.entries(f"result:{id}", after)
        if call.state == "finished":
            self._logs.mark_sent(f"events:{id}")
            self._logs.mark_sent(f"result:{id}")
        return Tail(call.state, b"", self._seconds, events, pieces, call.result_from)

    def leave(self, place: Place, certainty: Certainty) -> None:
        """Only nginx's legs report that, and they need Redis."""

    async def expire(self) -> None:
        while self._calls and next(iter(self._calls.values())).written_at < monotonic() - self._seconds:
            self._calls.popitem(last=False)

    def _wake(self, reader: str) -> None:
        if reader in self.sleepers:
            self.sleepers[reader]()


def _number_of(name: str) -> int:
    """Names are given in rising order."""
    return int(name.partition(".")[2])
