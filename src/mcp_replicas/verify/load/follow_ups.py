"""The calls with which a user finds out what became of each of its orders, and cleans up."""

import heapq
import time

from ..checker.history import DELETE_ORDER, READ_ORDER, Call

# A call that failed or took this long may have left an attempt behind, in a frozen replica for example.
SLOW_SECONDS = 1.0
# By default such an attempt may write for 40 s, so its order is read only after that.
SETTLE_SECONDS = 60.0
# How long a user that is leaving may spend on the orders that it still has.
LAST_FOLLOW_UPS_SECONDS = 20.0


class FollowUps:
    """One user's calls that are still to be made, each with the time at which it is due.

    Each order is written once and then read. If it is found, it is deleted and read again. A read that goes
    wrong is made again, since it changes nothing. A write or a delete never is, and what that leaves expires.
    """

    def __init__(self) -> None:
        self._waiting: list[tuple[float, str, str]] = []
        self._deleted: set[str] = set()
        self._may_wait = True

    def __len__(self) -> int:
        return len(self._waiting)

    def add_after(self, call: Call) -> None:
        """Plan what follows `call`, which was made for an order."""
        if call.tool == READ_ORDER and call.outcome == "ok":
            if call.order in self._deleted:
                self._deleted.remove(call.order)
            elif call.value:
                self._deleted.add(call.order)
                heapq.heappush(self._waiting, (call.end, DELETE_ORDER, call.order))
            return
        is_settled = call.outcome == "ok" and call.end - call.start < SLOW_SECONDS
        due = call.end if is_settled else call.end + SETTLE_SECONDS
        heapq.heappush(self._waiting, (due, READ_ORDER, call.order))

    def take_due(self) -> tuple[str, str] | None:
        """The tool and the order of the next call, if one is due."""
        if not self._waiting or (self._may_wait and self._waiting[0][0] > time.monotonic()):
            return None
        _, tool, order = heapq.heappop(self._waiting)
        return tool, order

    def stop_waiting(self) -> None:
        """Make every call due, because the run is ending."""
        self._may_wait = False
