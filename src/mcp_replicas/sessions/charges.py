"""Quotas in memory for things that grow, shrink and end at no fixed time. charges.lua does the same in Redis."""

from collections import Counter

from ..quota import has_room


class Charges:
    """Counts what each caller holds of one limit."""

    def __init__(self, limit: int) -> None:
        self._limit = limit
        self._total = 0
        self._held: Counter[str] = Counter()

    def has_room(self, caller: str, amount: int) -> bool:
        return has_room(self._held[caller], self._total, amount, self._limit)

    def could_make_room(self, caller: str, amount: int) -> bool:
        """Whether the caller would have room if it held nothing."""
        return has_room(0, self._total - self._held[caller], amount, self._limit)

    def add(self, caller: str, amount: int) -> None:
        """A negative amount is given back."""
        self._total += amount
        self._held[caller] += amount
        if not self._held[caller]:
            del self._held[caller]
