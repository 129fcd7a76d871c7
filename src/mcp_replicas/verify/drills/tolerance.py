"""Which calls a fault may make fail. Each function is given such a call, and the time at which the fault began."""

from collections.abc import Callable

from ..checker.history import CONFIRMED_ADD, PLACE_ORDER, READ, READ_ORDER, SEND_ORDER, Call

Tolerance = Callable[[Call, float], bool]


def nothing(call: Call, began: float) -> bool:
    return False


def any_call(call: Call, began: float) -> bool:
    return True


def calls_under_way(call: Call, began: float) -> bool:
    """A call is under way once its response has begun, after which nginx cannot send it to another replica."""
    return call.under_way


def calls_that_cannot_move(call: Call, began: float) -> bool:
    """For a worker that dies or freezes."""
    return call.under_way or was_not_replayed(call)


def calls_that_cannot_be_handed_back(call: Call, began: float) -> bool:
    """For a replica without Redis. A heartbeat is no excuse here: the call should have gone back to nginx instead."""
    return _has_asked(call) or was_not_replayed(call)


def refused_writes(call: Call, began: float) -> bool:
    """For a full Redis. Reads work, and a write is "not applied" unless its call may have had another effect."""
    if call.tool in (READ, READ_ORDER):
        return False
    # As the fault began, PLACE_ORDER may have been between its two writes, and SEND_ORDER (not replayable) running.
    may_be_half_done = call.tool in (PLACE_ORDER, SEND_ORDER) and call.start < began
    return call.outcome == "failed" or may_be_half_done or _has_asked(call)


def was_not_replayed(call: Call) -> bool:
    """The tool that is not replayable ended as "outcome unknown", where another would have been run again."""
    return call.tool == SEND_ORDER and call.outcome == "unknown"


def _has_asked(call: Call) -> bool:
    return call.tool == CONFIRMED_ADD and call.under_way
