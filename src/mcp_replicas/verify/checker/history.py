"""The checker's input: what happened to each call of a load test."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from ..client.answers import CallOutcome
from ..client.protocol import Era

# The tools of services/counter.
ADD = "counter"
READ = "read_counter"
SESSION_ADD = "session_counter"
CONFIRMED_ADD = "confirmed_counter"
STORED_ADD = "stored_counter"
PLACE_ORDER = "place_order"
SEND_ORDER = "send_order"  # the one tool that is not replayable
READ_ORDER = "read_order"
DELETE_ORDER = "delete_order"

COUNTER_ADDS = (ADD, CONFIRMED_ADD, PLACE_ORDER)  # all add to the run's counter
ORDER_TOOLS = (PLACE_ORDER, SEND_ORDER, READ_ORDER, DELETE_ORDER)
COUNTING_TOOLS = (ADD, READ, SESSION_ADD, CONFIRMED_ADD, STORED_ADD, *ORDER_TOOLS)  # all return a count


class Call(NamedTuple):
    """One call, as the user who made it saw it."""

    tool: str
    """A tool's name, or "initialize" or "DELETE" where opening or ending a session went wrong."""
    outcome: CallOutcome
    """A failed call was certainly not applied. An unknown one may have been applied, or may yet be."""
    start: float
    """From `time.monotonic()`, which all processes of a machine share."""
    end: float
    value: int | None = None
    replica: str = ""
    era: Era = "modern"
    session: str = ""
    """A label of ours, since the real id would let a reader of the report use the session."""
    under_way: bool = False
    """A stream or an elicitation began before the final answer. Otherwise the call is plain."""
    hung: bool = False
    lost_session: bool = False
    error: str = ""
    order: str = ""
    """The order that one of `ORDER_TOOLS` was called for."""


@dataclass(frozen=True)
class History:
    """All calls of one run, in any order."""

    calls: Sequence[Call]
    final: int | None = None
    """The counter after the last call, or None where it could not be read."""
    counted: bool = True
    """False where another tool than the counter was loaded, so that the calls have no values."""
