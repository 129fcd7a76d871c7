"""What `Counter` and `Store` need of a place that holds their values."""

from collections.abc import Callable
from typing import Protocol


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
