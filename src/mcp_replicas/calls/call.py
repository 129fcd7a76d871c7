from collections.abc import Callable
from contextvars import ContextVar
from time import time
from typing import TYPE_CHECKING, TypeVar

from ..outcomes import OutcomeUnknown, Unavailable

if TYPE_CHECKING:
    from ..state.backend import Backend

_Tool = TypeVar("_Tool", bound=Callable[..., object])
_MARK = "__mcp_replicas_replayable__"


def replayable(tool: _Tool) -> _Tool:
    """Declare that a tool's only effects are on `Counter` and `Store`, so a retry may run it again.

    Put it below `@mcp.tool()`. Given the same arguments, the tool must make the same writes.
    """
    setattr(tool, _MARK, True)
    return tool


def is_replayable(tool: object) -> bool:
    return getattr(tool, _MARK, False) is True


class Call:
    """One attempt at a request. Attempts at the same request share `record`, a hash in Redis.

    The record lives until `deadline` at least, and the attempt may write only until then: so no
    attempt can write after the record that would have stopped it has gone.
    """

    caller = ""  # whose quotas it uses: the principal, or without auth the client's address
    claimant = ""  # this attempt's name, `<worker>.<number>`, if it claims the call
    effects = 0  # how many of its steps may have taken effect
    may_be_retried = False  # by nginx
    may_outlive_record = False  # nothing renews the record any more, so late writes are calls of their own
    may_rerun = False
    session: "Backend | None" = None
    was_tried = False  # an earlier attempt may have run

    def __init__(self, request_id: str, record_seconds: int, born: float | None = None) -> None:
        self.request_id = self.record = request_id
        self.deadline = int(((born or time()) + record_seconds) * 1000)  # in ms, judged by Redis's clock
        self._writes: dict[str, int] = {}

    def verdict_on(self, failure: Unavailable) -> Unavailable | OutcomeUnknown:
        """What the caller is told when one step was not applied."""
        if self.was_tried:
            return OutcomeUnknown(f"{failure.cause}, and an earlier attempt may have taken effect")
        return (
            OutcomeUnknown(f"{failure.cause}, and part of the call may have taken effect") if self.effects else failure
        )

    def next_write(self, key: str) -> str:
        """Counted for each key, so that concurrent writes to different keys may replay in any order."""
        self._writes[key] = nth = self._writes.get(key, 0) + 1
        return f"{nth} {key}"


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)
