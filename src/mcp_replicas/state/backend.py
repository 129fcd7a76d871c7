"""What `Counter` and `Store` need of a place that holds their values, and the simplest such place: memory."""

import math
from collections.abc import Callable
from time import monotonic
from typing import Protocol

from ..execution.attempt import current_attempt
from ..outcomes import Unavailable


class Backend(Protocol):
    """A backend holds counts and JSON text by key. `ttl` is in milliseconds.

    Each method is atomic, and fails with one of the errors in outcomes.py.
    """

    async def get(self, key: str) -> bytes | None: ...

    async def add(self, key: str, amount: int) -> int: ...

    async def set(self, key: str, value: bytes, ttl: int | None) -> None: ...

    async def delete(self, key: str) -> bool: ...

    async def update(self, key: str, change: Callable[[bytes | None], bytes], ttl: int | None) -> bytes:
        """Without `ttl`, the value keeps the expiry that it had."""


class MemoryBackend:
    """This backend holds values in this process. One event loop uses it and no method suspends, so each is atomic."""

    __slots__ = ("_purge_at", "_values")

    def __init__(self) -> None:
        self._values: dict[str, tuple[bytes, float]] = {}
        self._purge_at = 64

    async def get(self, key: str) -> bytes | None:
        return self._live(key)[0]

    async def add(self, key: str, amount: int) -> int:
        count = int(self._live(key)[0] or 0) + amount
        if not -(2**63) <= count < 2**63:
            raise Unavailable("the count would overflow 64 bits")
        self._put(key, b"%d" % count, math.inf)
        return count

    async def set(self, key: str, value: bytes, ttl: int | None) -> None:
        self._put(key, value, monotonic() + ttl / 1000 if ttl else math.inf)

    async def delete(self, key: str) -> bool:
        existed = self._live(key)[0] is not None
        self._put(key, b"", 0)  # expired, and so gone at the next purge
        return existed

    async def update(self, key: str, change: Callable[[bytes | None], bytes], ttl: int | None) -> bytes:
        old, expiry = self._live(key)
        self._put(key, new := change(old), monotonic() + ttl / 1000 if ttl else expiry)
        return new

    def _live(self, key: str) -> tuple[bytes | None, float]:
        entry = self._values.get(key)
        return entry if entry and entry[1] > monotonic() else (None, math.inf)

    def _put(self, key: str, value: bytes, expiry: float) -> None:
        attempt = current_attempt.get()
        if attempt:
            attempt.add_effect()
        self._values[key] = value, expiry
        if len(self._values) >= self._purge_at:
            now = monotonic()
            self._values = {key: entry for key, entry in self._values.items() if entry[1] > now}
            self._purge_at = 2 * len(self._values) + 64
