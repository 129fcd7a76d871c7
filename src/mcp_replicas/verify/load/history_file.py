"""The files through which Locust's processes hand their calls to the process that started them."""

import gc
import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from ..checker.history import Call

# The environment variable that tells a Locust process where to write.
HISTORY_FILE_VARIABLE = "LOADTEST_HISTORY_FILE"


class HistoryWriter:
    """Appends calls to a file, one batch on each line. A batch is stored by column, which reads back fast."""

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
                    calls += _calls_in(line)
        finally:
            gc.enable()
        return calls


def _calls_in(batch: bytes) -> Iterator[Call]:
    return map(Call._make, zip(*map(_restored, json.loads(batch)), strict=True))


def _restored(column: list[Any]) -> Iterable[Any]:
    if isinstance(column[0], str):
        return map(sys.intern, column)  # the same few names recur, and sharing them halves a long history's memory
    return map(tuple, column) if isinstance(column[0], list) else column
