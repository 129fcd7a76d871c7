from collections.abc import Callable
from contextvars import ContextVar
from typing import TYPE_CHECKING, TypeVar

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

    __slots__ = (
        "deadline",
        "had_effect",
        "is_over",
        "may_be_retried",
        "record",
        "request_id",
        "session",
        "was_tried",
        "writes",
    )

    def __init__(self, request_id: str, deadline: int) -> None:
        self.request_id = self.record = request_id
        self.deadline = deadline  # ms since the epoch, judged by Redis's clock
        self.may_be_retried = False  # by nginx
        self.was_tried = False  # an earlier attempt may have run
        self.had_effect = False
        self.is_over = False
        self.session: Backend | None = None
        self.writes: dict[str, int] = {}

    def next_write(self, key: str) -> str:
        """Counted for each key, so that concurrent writes to different keys may replay in any order."""
        self.writes[key] = nth = self.writes.get(key, 0) + 1
        return f"{nth} {key}"


current_call: ContextVar[Call | None] = ContextVar("current_call", default=None)
