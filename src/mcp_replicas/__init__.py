"""Make N replicas of an MCP server behave like one."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .api import Counter, NoSession, OutcomeUnknown, Store, Unavailable, create_app, replayable

__all__ = ["Counter", "NoSession", "OutcomeUnknown", "Store", "Unavailable", "create_app", "replayable"]


def __getattr__(name: str) -> Any:
    # Importing the SDK takes most of a second, which the command must not pay.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(".api", __name__), name)
