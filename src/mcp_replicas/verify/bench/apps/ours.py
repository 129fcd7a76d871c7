"""The server on `Counter` and `Store`, for `mcp-replicas serve`."""

from collections.abc import Callable

from mcp_replicas import Counter, Store

from ..contenders import Contender
from .tools import build


class SharedCounts:
    """`Counts` on this project's state API."""

    async def add(self, name: str) -> int:
        return await Counter(name).add()

    def add_sync(self, name: str) -> int:
        return Counter(name).add_sync()

    async def update(self, key: str, change: Callable[[int], int]) -> int:
        return int(await Store("bench").update(key, change, default=0))


mcp = build(SharedCounts(), Contender.of_this_replica().tools)
