"""A worker's copy of the latest changes, from which all its GET streams catch up."""

import bisect
from collections import OrderedDict
from collections.abc import Collection, Iterable

from mcp.shared.subscriptions import ResourceUpdated, ServerEvent

from ..redis.subscriber import LOG_ENTRIES
from .session import MAX_URI_LENGTH

Position = tuple[int, int]
Entry = tuple[Position, ServerEvent | None]  # None takes up a position, and concerns no session

CAPACITY = LOG_ENTRIES + 1000  # Redis trims its log only roughly

_LISTS = None  # the topic of every change to a list, since every session wants those


class ChangeHistory:
    """Holds every entry from its oldest to its newest, with no gap.

    Entries are also indexed by topic, so the work of catching up does not depend on the number of unrelated changes.
    """

    def __init__(self, start: Position) -> None:
        self._entries: OrderedDict[Position, ServerEvent | None] = OrderedDict({start: None})
        self._by_topic: dict[str | None, list[Position]] = {}

    def __contains__(self, position: Position) -> bool:
        return position in self._entries

    @property
    def oldest(self) -> Position:
        return next(iter(self._entries))

    @property
    def is_full(self) -> bool:
        return len(self._entries) >= CAPACITY

    def append(self, position: Position, change: ServerEvent | None) -> None:
        if self.is_full:
            self._drop_oldest()
        self._put(position, change)

    def prepend(self, newest_first: Iterable[Entry]) -> None:
        """The first must be at `oldest`, of which only the position may be known so far."""
        for position, change in newest_first:
            if self.is_full:
                return
            if self._entries.get(position) is None:
                self._put(position, change)
                self._entries.move_to_end(position, last=False)

    def after(self, position: Position, uris: Collection[str], most: int) -> list[tuple[Position, ServerEvent]] | None:
        """The changes to lists and to these URIs, in order. None if some are not known, or there are over `most`."""
        if position < self.oldest:
            return None
        found: list[Position] = []
        for topic in (_LISTS, *uris):
            positions = self._by_topic.get(topic)
            if positions and positions[-1] > position:
                found += positions[bisect.bisect_right(positions, position) :]
                if len(found) > most:
                    return None
        return [(at, change) for at in sorted(found) if (change := self._entries[at])]

    def _put(self, position: Position, change: ServerEvent | None) -> None:
        if isinstance(change, ResourceUpdated) and len(change.uri) > MAX_URI_LENGTH:
            change = None
        self._entries[position] = change
        if change:
            bisect.insort(self._by_topic.setdefault(_topic_of(change), []), position)

    def _drop_oldest(self) -> None:
        _, change = self._entries.popitem(last=False)
        if change:
            positions = self._by_topic[_topic_of(change)]
            del positions[0]
            if not positions:
                del self._by_topic[_topic_of(change)]


def _topic_of(change: ServerEvent) -> str | None:
    return change.uri if isinstance(change, ResourceUpdated) else _LISTS
