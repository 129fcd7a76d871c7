"""Server-sent events."""

from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple


class SseEvent(NamedTuple):
    """This is one server-sent event."""

    id: str | None
    data: bytes
    """Empty in a priming event, which only gives the client an id to resume from."""


class SseParser:
    """Parses one event stream, wherever its chunks happen to end.

    `last_id` and `retry_seconds` say how to resume the stream. An event that is cut short leaves `last_id` alone.
    So does one whose type is not `message`, which is skipped: that is how the stack cancels half an event.
    """

    def __init__(self) -> None:
        self.last_id = ""
        self.retry_seconds = 1.0
        self._fields: dict[bytes, list[bytes]]
        self._start_response()

    def read(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield the data of each event in one response. For a resumed stream, call this again with the next one."""
        self._start_response()
        for chunk in chunks:
            for event in self.feed(chunk):
                if event.data.strip():
                    yield event.data

    def feed(self, chunk: bytes) -> Iterator[SseEvent]:
        """Yield the events that `chunk` completes."""
        for line in self._lines(chunk):
            name, _, value = line.partition(b":")
            if name:
                self._fields.setdefault(name, []).append(value.removeprefix(b" "))
            elif not line and self._fields:
                fields, self._fields = self._fields, {}
                if fields.get(b"event", [b""])[-1] in (b"", b"message"):
                    yield self._end_event(fields)

    def _start_response(self) -> None:
        self._fields = {}
        self._partial_line = b""
        self._after_cr = False

    def _lines(self, chunk: bytes) -> list[bytes]:
        """A line ends in CR, LF or CRLF, and a CRLF may be split between two chunks."""
        text = self._partial_line + (chunk.removeprefix(b"\n") if self._after_cr else chunk)
        self._after_cr = chunk.endswith(b"\r")
        lines = text.splitlines()
        self._partial_line = lines.pop() if text and not text.endswith((b"\r", b"\n")) else b""
        return lines

    def _end_event(self, fields: dict[bytes, list[bytes]]) -> SseEvent:
        event_id = None
        if b"id" in fields:
            event_id = self.last_id = fields[b"id"][-1].decode("latin-1")
        if b"retry" in fields and fields[b"retry"][-1].isdigit():
            self.retry_seconds = float(fields[b"retry"][-1]) / 1000
        return SseEvent(event_id, b"\n".join(fields.get(b"data", ())))


def is_event_stream(headers: Mapping[str, str]) -> bool:
    return headers.get("content-type", "").lower().startswith("text/event-stream")
