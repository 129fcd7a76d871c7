"""A call's SSE stream in a session: each event is also logged, so that any worker can resume it."""

import asyncio
import re
from base64 import urlsafe_b64decode, urlsafe_b64encode
from typing import Any

from mcp.shared.dispatcher import as_request_id
from mcp_types import RequestId
from pydantic_core import from_json, to_json

from ..sessions.session import ENTRY_OVERHEAD, Event, Sessions

# <worker>.<attempt>.<request id>, then the event's offset. The request's id is in there so that a stream
# whose worker and log are both gone can still end with an error that the client can match to its call.
EVENT_ID = re.compile(r"([0-9a-f]{16}\.\d{1,20}\.([\w=-]{0,200}))\.(\d{1,15})", re.ASCII)


def request_id_in(encoded: str) -> RequestId | None:
    try:
        return as_request_id(from_json(urlsafe_b64decode(encoded)))
    except ValueError:
        return None


class CallStream:
    __slots__ = ("_name", "_offset", "_session_id", "_sessions", "logged")

    def __init__(self, sessions: Sessions, session_id: str, attempt: str, request_id: RequestId) -> None:
        encoded = urlsafe_b64encode(to_json(request_id)).decode()
        self._name = f"{attempt}.{encoded if len(encoded) <= 200 else ''}"
        self._sessions = sessions
        self._session_id = session_id
        self._offset = 0
        self.logged: asyncio.Future[Any]

    def add(self, payload: bytes, *, is_spare: bool, is_last: bool = False, question: str = "") -> str:
        """Returns the event's id. An empty payload only starts the log or keeps it alive."""
        self._offset += len(payload) + ENTRY_OVERHEAD
        event = Event(self._offset, payload, is_last)
        self.logged = self._sessions.log(self._session_id, self._name, event, is_spare=is_spare, question=question)
        return f"{self._name}.{self._offset}"
