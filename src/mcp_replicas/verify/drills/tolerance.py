"""Which calls a fault may make fail. Each function is given such a call, which ran during the outage."""

from collections.abc import Callable
from typing import NamedTuple

from ...outcomes import OUTCOME_UNKNOWN, UNAVAILABLE
from ..checker.history import CONFIRMED_ADD, DOUBLE_ADDS, PLACE_ORDER, READ, READ_ORDER, SEND_ORDER, Call

_ONSET_SECONDS = 1  # a fault takes hold within this time of its start, and a call's first write comes as soon


class Outage(NamedTuple):
    """An outage lasts from the start of a fault until the stack is ready again."""

    began: float
    undone: float
    """When the fault itself was over."""
    ended: float
    redis_timeout: float
    """How long this stack's calls wait for Redis."""

    def overlaps(self, call: Call) -> bool:
        return call.end >= self.began and call.start <= self.ended


Tolerance = Callable[[Call, Outage], bool]


def nothing(call: Call, outage: Outage) -> bool:
    """For a deploy, and for a Redis that is back before calls stop waiting for it."""
    return False


def any_call(call: Call, outage: Outage) -> bool:
    """For the loss of nginx, which holds every client's connection."""
    return True


def calls_that_are_not_replayable(call: Call, outage: Outage) -> bool:
    """For a worker that dies, freezes or is cut off."""
    return was_not_replayed(call) and call.start <= outage.undone


def calls_that_gave_up_on_redis(call: Call, outage: Outage) -> bool:
    """For a Redis that is silent for longer than calls wait.

    A call that has waited for its full time may end in an error that gives its outcome. Its user's next call waits
    too, but Redis is back in time for that one, so it must succeed.
    """
    waited = min(call.end, outage.undone) - max(call.start, outage.began)
    is_explained = call.code in (OUTCOME_UNKNOWN, UNAVAILABLE) or _asks_on_its_stream(call)
    sleeps_through_it = call.start < outage.began - _ONSET_SECONDS and call.start + call.seconds > outage.undone
    return is_explained and not sleeps_through_it and waited >= outage.redis_timeout


def refused_writes(call: Call, outage: Outage) -> bool:
    """For a full Redis. Reads work, and a write is "not applied" unless its call may have had another effect."""
    if call.tool in (READ, READ_ORDER):
        return False
    if call.code == UNAVAILABLE or _asks_on_its_stream(call):
        return True
    # A slow call that sleeps through the whole outage has no write to be refused.
    spans_its_start = call.start < outage.began + _ONSET_SECONDS and call.start + call.seconds < outage.undone
    return call.code == OUTCOME_UNKNOWN and call.tool in (PLACE_ORDER, SEND_ORDER, *DOUBLE_ADDS) and spans_its_start


def was_not_replayed(call: Call) -> bool:
    """The tool that is not replayable ended in the JSON-RPC error "outcome unknown", where another would run again."""
    return call.tool == SEND_ORDER and call.code == OUTCOME_UNKNOWN


def _asks_on_its_stream(call: Call) -> bool:
    """The client's reply is then a request of its own, which needs Redis. If that is refused, the call is unknown."""
    return call.tool == CONFIRMED_ADD and call.era == "legacy"
