"""What one attempt at a call has read and written, so that a later attempt can see the same world."""

import hashlib

import msgspec

# The most bytes of values that one attempt keeps, as a multiple of the largest single value.
VALUES_KEPT = 16

# How a read is recorded: its value, or only the value's digest.
VALUE, DIGEST = b"=", b"#"

Reads = dict[str, bytes]  # entries, by the name of the read

encode_reads = msgspec.msgpack.encode
decode_reads = msgspec.msgpack.Decoder(Reads).decode


class Journal:
    """Names an attempt's reads and writes, and holds its reads until its next write takes them to Redis.

    Reads after the last write are never recorded: no effect depends on them, so a replay may make them anew.
    Steps are counted for each key, so that concurrent steps on different keys may replay in any order.
    """

    __slots__ = ("_kept_bytes", "_reads", "_unsaved", "_writes", "has_locked")

    def __init__(self) -> None:
        self._reads: dict[str, int] = {}
        self._writes: dict[str, int] = {}
        self._unsaved: Reads = {}
        self._kept_bytes = 0
        self.has_locked = False  # some step has taken a key's lock, to keep its place among the others

    @property
    def is_empty(self) -> bool:
        return not (self._reads or self._writes)

    def name_write(self, key: str) -> str:
        self._writes[key] = number = self._writes.get(key, 0) + 1
        return f"{number} {key}"

    def name_read(self, key: str) -> str:
        self._reads[key] = number = self._reads.get(key, 0) + 1
        return f"read {number} {key}"

    def add_read(self, name: str, value: bytes | None, largest: int) -> None:
        """A value over `largest` is recorded by its digest, which serves a replay as long as it stays the same."""
        value = value or b""
        self._kept_bytes -= len(self._unsaved.get(name, b""))  # an update that lost a race reads again
        if len(value) <= largest and self._kept_bytes + len(value) <= VALUES_KEPT * largest:
            entry = VALUE + value
        else:
            entry = DIGEST + sha1(value).encode()
        self._unsaved[name] = entry
        self._kept_bytes += len(entry)

    def take_unsaved(self) -> Reads:
        """The reads for the write that is about to be sent."""
        unsaved, self._unsaved = self._unsaved, {}
        return unsaved

    def put_back(self, reads: Reads) -> None:
        """The write that took these reads was not made, so the next one takes them."""
        self._unsaved = reads | self._unsaved


def is_write(name: str) -> bool:
    """Whether this field of a call's record is a write."""
    return name[0].isdigit()


def sha1(value: bytes) -> str:
    """The one hash that Redis's Lua has."""
    return hashlib.sha1(value, usedforsecurity=False).hexdigest()
