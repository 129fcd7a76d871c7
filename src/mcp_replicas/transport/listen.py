"""A modern `subscriptions/listen` request: an exchange that is a stream."""

from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, ServerEvent

from ..sessions.changes import Position
from . import wire
from .exchange import Exchange


class Listen(Exchange):
    async def serve(self) -> None:
        traffic, changes = self._worker.traffic, self._worker.changes
        if not self._inbound.accepts.sse:
            raise wire.Refusal(406, "subscriptions/listen needs Accept: text/event-stream")
        traffic.admit_stream(self._inbound.call)
        self._inbound.call.is_over = True  # it has no record to keep alive
        traffic.streams.add(self)
        changes.listeners.add(self)
        try:
            await self._serve()
        finally:
            traffic.streams.remove(self)
            changes.listeners.remove(self)

    def end(self) -> None:
        self._stop(wire.result_member({"resultType": "complete", "_meta": {SUBSCRIPTION_ID_META_KEY: self.request_id}}))

    def hear(self, position: Position, change: ServerEvent) -> None:
        """The server's own handler filters and sends it."""

    def missed(self) -> None:
        self.end()
