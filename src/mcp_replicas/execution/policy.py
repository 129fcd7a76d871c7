"""What may be done with a call that arrives again."""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

_Tool = TypeVar("_Tool", bound=Callable[..., object])
_MARK = "__mcp_replicas_replayable__"


class Policy(NamedTuple):
    """A policy says whether a call is meant to change anything, and whether its handler may run a second time.

    A call that is not leased costs Redis nothing while it runs, but its record expires however long it goes on.
    """

    has_effects: bool
    may_rerun: bool
    is_leased: bool = True


AT_MOST_ONCE = Policy(has_effects=True, may_rerun=False)  # a tool or a custom method that promises nothing
REPLAYABLE = Policy(has_effects=True, may_rerun=True)  # a replayable or read-only tool
WITHOUT_EFFECTS = Policy(has_effects=False, may_rerun=True)  # the protocol's other methods, such as tools/list
SUBSCRIPTION = Policy(has_effects=False, may_rerun=True, is_leased=False)  # thousands of these may be idle


def replayable(tool: _Tool) -> _Tool:
    """Declare that a tool's only effects are on `Counter` and `Store`, so a retry may run it again.

    Put it below `@mcp.tool()`. Given the same arguments and the same values read, it must make the same writes.
    """
    setattr(tool, _MARK, True)
    return tool


def is_replayable(tool: object) -> bool:
    return getattr(tool, _MARK, False) is True
