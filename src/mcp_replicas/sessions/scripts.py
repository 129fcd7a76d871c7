"""Puts together the Lua scripts about a session."""

from pathlib import Path

from ..redis.subscriber import MESSAGES_LUA
from .session import ENTRY_OVERHEAD, LOG_BYTES, LOG_OVERHEAD, SESSION_BYTES, STANDALONE

# A signal that wakes every reader of a worker. See `signals.encode` for its form.
WAKE_ALL = r'["wake","","[\"wake_all\",\"\",null]"]'
SMALL_ANSWER_BYTES = 1024

_CONSTANTS = {
    "STANDALONE": STANDALONE,
    "WAKE_ALL": WAKE_ALL,
    "SESSION_BYTES": SESSION_BYTES,
    "LOG_BYTES": LOG_BYTES,
    "LOG_OVERHEAD": LOG_OVERHEAD,
    "ENTRY_OVERHEAD": ENTRY_OVERHEAD,
    "SMALL_ANSWER_BYTES": SMALL_ANSWER_BYTES,
}


def read(name: str) -> str:
    return Path(__file__).with_name(name).read_text()


def about_session(name: str) -> str:
    """The script in the file `name`, after all that common.lua gives it and needs."""
    constants = "".join(f"local {constant} = {value!r}\n" for constant, value in _CONSTANTS.items())
    return constants + MESSAGES_LUA + read("charges.lua") + read("common.lua") + read(name)
