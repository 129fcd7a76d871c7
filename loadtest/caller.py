"""One simulated user: it picks calls, makes them and says what happened."""

import random
import time
import uuid
from collections.abc import Callable

from .answers import Attempt, CallError, count_in
from .client import Client
from .history import Call
from .workload import Workload


class Caller:
    def __init__(self, workload: Workload, client: Client) -> None:
        self._workload = workload
        self._client = client
        self._session = ""
        self._mix: list[str] = []

    def step(self) -> Call:
        """Make one call, first opening a session if need be. A handshake is reported only when it goes wrong."""
        if not self._client.is_open:
            self._session = ""
            handshake = self._observe("initialize", self._open)
            if handshake.outcome != "ok":
                return handshake
        tool = random.choice(self._mix)
        return self._observe(tool, lambda attempt: self._call(attempt, tool))

    def leave(self) -> Call | None:
        """End the session, and report that only when it goes wrong."""
        farewell = self._observe("DELETE", self._client.close)
        return None if farewell.outcome == "ok" else farewell

    def _open(self, attempt: Attempt) -> None:
        client = self._client
        client.open(attempt)
        self._session = uuid.uuid4().hex[:12] if client.session_id else ""
        self._mix = self._workload.mix(client.era, in_session=bool(client.session_id), confirms=client.confirms)

    def _call(self, attempt: Attempt, tool: str) -> int | None:
        workload = self._workload
        result = self._client.call(attempt, tool, workload.arguments_for(tool), workload.routing)
        return None if workload.tool else count_in(result)

    def _observe(self, name: str, action: Callable[[Attempt], int | None]) -> Call:
        attempt = Attempt()
        value, failure = None, None
        try:
            value = action(attempt)
        except CallError as error:
            failure = error
        end = time.monotonic()
        return Call(
            tool=name,
            outcome=failure.outcome if failure else "ok",
            start=attempt.start,
            end=end,
            value=value,
            replica=attempt.replica,
            era=self._client.era,
            session=self._session,
            under_way=attempt.under_way,
            hung=failure is not None and failure.hung,
            lost_session=attempt.lost_session,
            error=str(failure or ""),
        )
