"""How callers share a limit, so that no one of them can use it up. link/prelude.lua applies the same rule in Redis."""

from collections.abc import Iterator
from typing import Generic, Protocol, TypeVar

# A caller may hold this many times what is still free: one alone gets three quarters of a limit.
SHARE = 3


def has_room(held: int, total: int, amount: int, limit: int) -> bool:
    """Whether a caller that holds `held` may take `amount` more, when all callers together hold `total`."""
    return total + amount <= limit and held < SHARE * (limit - total)


class _Held(Protocol):
    caller: str


_T = TypeVar("_T", bound=_Held)


class Shares(Generic[_T]):
    """A set of things that each belong to a caller. It counts them by caller, and says who may add one more."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._items: set[_T] = set()
        self._held: dict[str, int] = {}

    def __len__(self) -> int:
        return len(self._items)

    def __iter__(self) -> Iterator[_T]:
        return iter(self._items)

    def has_room_for(self, caller: str) -> bool:
        return has_room(self._held.get(caller, 0), len(self._items), 1, self._limit)

    def is_held_by(self, caller: str) -> bool:
        return caller in self._held

    def add(self, item: _T) -> None:
        self._items.add(item)
        self._held[item.caller] = self._held.get(item.caller, 0) + 1

    def remove(self, item: _T) -> None:
        self._items.remove(item)
        if held := self._held.pop(item.caller) - 1:
            self._held[item.caller] = held
