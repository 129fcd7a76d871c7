from collections.abc import Callable
from contextvars import ContextVar
from time import time
from typing import TYPE_CHECKING, TypeVar

from ..outcomes import OutcomeUnknown, Unavailable
from .journal import Journal

if TYPE_CHECKING:
    from ..state.backend import Backend
    from .replay import Replay

_Tool = TypeVar("_Tool", bound=Callable[..., object])
_MARK = "__mcp_replicas_replayable__"


def replayable(tool: _Tool) -> _Tool:
    """Declare that a tool's only effects are on `Counter` and `Store`, so a retry may run it again.

    Put it below `@mcp.tool()`. Given the same arguments and the same values read, it must make the same writes.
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
    is_journaled = False  # a later attempt may run it again, so what it reads is recorded
    may_be_handed_back = False  # nginx would try another replica, if this one has no Redis
    may_be_retried = False  # by nginx
    may_outlive_record = False  # nothing renews the record any more, so late writes are calls of their own
    may_rerun = False
    replay: "Replay | None" = None
    session: "Backend | None" = None
    was_not_applied = False  # its caller has been told so
    was_tried = False  # an earlier attempt may have run

    def __init__(self, request_id: str, record_seconds: int, born: float | None = None) -> None:
        self.request_id = self.record = request_id
        self.deadline = int(((born or time()) + record_seconds) * 1000)  # in ms, judged by Redis's clock
        self.journal = Journal()

    def verdict_on(self, failure: Unavailable) -> Unavailable | OutcomeUnknown:
        """What the caller is told when one step was not applied."""
        if self.was_tried:
            return OutcomeUnknown(f"{failure.cause}, and an earlier attempt may have taken effect")
        if self.effects:
            return OutcomeUnknown(f"{failure.cause}, and part of the call may have taken effect")
        self.was_not_applied = True
        return failure

    def begin_write(self) -> None:
        """Counts it now, since the call may end while the write is still on its way."""
        if self.was_not_applied:
            raise Unavailable("the call has failed, and its caller was told that nothing took effect")
        self.effects += 1

    def error_for_step(self, failure: Unavailable) -> Unavailable | OutcomeUnknown:
        """What the tool is told. It may rely on `Unavailable` meaning that no attempt took this step."""
        if self.was_tried:
            return self.verdict_on(failure)
        # The tool may pass the text on to its caller, to whom it must not deny the call's other effects.
        return Unavailable(failure.cause, is_whole_call=not self.effects)

    def diverged(self, cause: str) -> OutcomeUnknown:
        """The error for a step that this attempt cannot take or repeat. It ends a replay for good."""
        return self.replay.fail(cause) if self.replay else OutcomeUnknown(cause)


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)
