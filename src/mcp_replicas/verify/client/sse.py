"""Server-sent events."""

from collections.abc import Iterable, Iterator


class EventStream:
    """One logical stream, which may arrive over several responses when it is resumed."""

    def __init__(self) -> None:
        self.last_id = ""
        self.retry_seconds = 1.0

    def read(self, chunks: Iterable[bytes]) -> Iterator[bytes]:
        """Yield each complete event's data. An event that is cut short leaves `last_id` alone."""
        data: list[bytes] = []
        event_id = self.last_id
        for line in lines(chunks):
            name, _, value = line.partition(b":")
            value = value.removeprefix(b" ")
            if not line:
                self.last_id = event_id
                if any(data):
                    yield b"\n".join(data)
                data = []
            elif name == b"data":
                data.append(value)
            elif name == b"id":
                event_id = value.decode("latin-1")
            elif name == b"retry" and value.isdigit():
                self.retry_seconds = int(value) / 1000


def lines(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """Split on CR, LF or CRLF, wherever the chunks happen to end."""
    partial = b""
    after_cr = False
    for chunk in chunks:
        pieces = (partial + (chunk.removeprefix(b"\n") if after_cr else chunk)).splitlines(keepends=True)
        after_cr = chunk.endswith(b"\r")
        partial = pieces.pop() if pieces and not pieces[-1].endswith((b"\r", b"\n")) else b""
        for piece in pieces:
            yield piece.rstrip(b"\r\n")
