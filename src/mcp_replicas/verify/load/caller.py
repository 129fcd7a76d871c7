"""One simulated user: it picks calls, makes them and says what happened."""

import random
import time
import uuid
from collections.abc import Callable, Iterator

from ..checker.history import NEW_ORDERS, Call
from ..client.answers import CallError, count_in
from ..client.blocking import McpClient
from .follow_ups import LAST_FOLLOW_UPS_SECONDS, FollowUps
from .workload import Workload


class Caller:
    def __init__(self, workload: Workload, client: McpClient) -> None:
        self._workload = workload
        self._client = client
        self._session = ""
        self._mix: list[str] = []
        self._follow_ups = FollowUps()

    def step(self) -> Call:
        """Make one call, first opening a session if need be. A handshake is reported only when it goes wrong."""
        if not self._client.is_open:
            self._session = ""
            handshake = self._observe("initialize", self._open)
            if handshake.outcome != "ok":
                return handshake
        tool, order = self._follow_ups.take_due() or self._choose()
        call = self._observe(tool, lambda: self._call(tool, order), order)
        if order:
            self._follow_ups.add_after(call)
        return call

    def finish_orders(self) -> Iterator[Call]:
        """Read back and delete the orders that are left. This stops at an error, unless a new session may cure it."""
        self._follow_ups.stop_waiting()
        deadline = time.monotonic() + LAST_FOLLOW_UPS_SECONDS
        while self._follow_ups and time.monotonic() < deadline:
            call = self.step()
            yield call
            if call.outcome != "ok" and not call.lost_session:
                return

    def leave(self) -> Call | None:
        """End the session, and report that only when it goes wrong."""
        farewell = self._observe("DELETE", self._client.close)
        return None if farewell.outcome == "ok" else farewell

    def _open(self) -> None:
        client = self._client
        client.open()
        self._session = uuid.uuid4().hex[:12] if client.session_id else ""
        self._mix = self._workload.mix(client.era, in_session=bool(client.session_id), confirms=client.confirms)

    def _choose(self) -> tuple[str, str]:
        """A tool, and the name of a new order if the tool makes one."""
        tool = random.choice(self._mix)
        makes_order = tool in NEW_ORDERS and not self._workload.tool
        return tool, f"loadtest-{uuid.uuid4().hex}" if makes_order else ""

    def _call(self, tool: str, order: str) -> int | None:
        workload = self._workload
        result = self._client.call(tool, workload.arguments_for(tool, order), workload.routing)
        return None if workload.tool else count_in(result)

    def _observe(self, name: str, action: Callable[[], int | None], order: str = "") -> Call:
        value, failure = None, None
        try:
            value = action()
        except CallError as error:
            failure = error
        end, trace = time.monotonic(), self._client.trace
        return Call(
            tool=name,
            outcome=failure.outcome if failure else "ok",
            start=trace.start,
            end=end,
            value=value,
            replica=trace.replica,
            era=self._client.era,
            session=self._session,
            under_way=trace.under_way,
            hung=failure is not None and failure.hung,
            lost_session=trace.lost_session,
            error=str(failure or ""),
            order=order,
        )
