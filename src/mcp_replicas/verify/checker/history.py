"""What happened to each call, and the files through which Locust's workers hand that over."""

import gc
import json
import sys
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ..client.answers import CallOutcome
from ..client.protocol import Era

ADD = "counter"
READ = "read_counter"
SESSION_ADD = "session_counter"
CONFIRMED_ADD = "confirmed_counter"
STORED_ADD = "stored_counter"
PLACE_ORDER = "place_order"
SEND_ORDER = "send_order"  # the one tool that is not replayable
READ_ORDER = "read_order"
DELETE_ORDER = "delete_order"

COUNTER_ADDS = (ADD, CONFIRMED_ADD, PLACE_ORDER)  # all add to the run's counter
NEW_ORDERS = (PLACE_ORDER, SEND_ORDER)
ORDER_TOOLS = (*NEW_ORDERS, READ_ORDER, DELETE_ORDER)


class Call(NamedTuple):
    tool: str
    """A tool's name, or "initialize" or "DELETE" where opening or ending a session went wrong."""
    outcome: CallOutcome
    """A failed call was certainly not applied. An unknown one may have been applied, or may yet be."""
    start: float
    """From `time.monotonic()`, which all processes of a machine share."""
    end: float
    value: int | None = None
    replica: str = ""
    era: Era = "modern"
    session: str = ""
    """A label of ours, since the real id would let a reader of the report use the session."""
    under_way: bool = False
    """A stream or an elicitation began before the final answer. Otherwise the call is plain."""
    hung: bool = False
    lost_session: bool = False
    error: str = ""
    order: str = ""
    """The order that one of `ORDER_TOOLS` was called for."""


@dataclass(frozen=True)
class History:
    calls: Sequence[Call]
    final: int | None = None
    """The counter after the last call, or None where it could not be read."""
    counted: bool = True
    """False where another tool than the counter was loaded, so that the calls have no values."""


class HistoryWriter:
    """Appends calls to a file, a batch to a line and a field to a list, which reads back fast."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._batch: list[Call] = []

    def add(self, call: Call) -> None:
        self._batch.append(call)

    def flush(self) -> None:
        if self._batch:
            with self._path.open("a") as file:
                file.write(json.dumps(list(zip(*self._batch, strict=True)), separators=(",", ":")) + "\n")
            self._batch.clear()


class HistoryReader:
    """Follows a file that a `HistoryWriter` may still be writing."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self._offset = 0

    def new_calls(self) -> list[Call]:
        calls: list[Call] = []
        if not self.path.exists():
            return calls
        # Calls hold no cycles, and the collector would walk all of them again and again as they pile up.
        gc.disable()
        try:
            with self.path.open("rb") as file:
                file.seek(self._offset)
                while (line := file.readline()).endswith(b"\n"):
                    self._offset += len(line)
                    calls += calls_in(line)
        finally:
            gc.enable()
        return calls


def calls_in(batch: bytes) -> Iterator[Call]:
    # The same few names recur in every call. Sharing them halves the memory of a long history.
    fields = [map(sys.intern, field) if isinstance(field[0], str) else field for field in json.loads(batch)]
    return map(Call._make, zip(*fields, strict=True))
