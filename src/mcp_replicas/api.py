"""The public names. Loading any loads all, so that hosts/request_state.py sees the user's server being built."""

from .execution.policy import replayable
from .outcomes import NoSession, OutcomeUnknown, Unavailable
from .server.app import create_app
from .state.handles import Counter, Store

__all__ = ["Counter", "NoSession", "OutcomeUnknown", "Store", "Unavailable", "create_app", "replayable"]
