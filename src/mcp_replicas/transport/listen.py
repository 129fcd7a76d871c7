"""A modern `subscriptions/listen` request: an exchange that is a stream."""

import asyncio
from typing import Any

from mcp.server.context import ServerRequestContext
from mcp.server.subscriptions import SubscriptionBus
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, ServerEvent, event_matches, event_to_notification
from mcp_types import (
    SubscriptionsAcknowledgedNotification,
    SubscriptionsAcknowledgedNotificationParams,
    SubscriptionsListenRequestParams,
    SubscriptionsListenResult,
)
from starlette.requests import Request

from ..hosts import sdk
from ..sessions.changes import MAX_BACKLOG, Position
from . import wire
from .exchange import Exchange
from .reply import Pulse, spawn


class Listen(Exchange):
    async def serve(self) -> None:
        traffic, changes = self._worker.traffic, self._worker.changes
        if not self._inbound.accepts.sse:
            raise wire.Refusal(406, "subscriptions/listen needs Accept: text/event-stream")
        traffic.admit_stream(self._inbound.call)
        self._inbound.call.may_outlive_record = True
        traffic.streams.add(self)
        changes.listeners.add(self)
        try:
            await self._serve()
        finally:
            traffic.streams.remove(self)
            changes.listeners.remove(self)

    def watch(self) -> None:
        """There may be thousands, so each sheds its request, and looks for a disconnect only at a heartbeat."""
        if self._reply.has_begun:
            self._inbound.body, self._inbound.headers = b"", {}
        self._vigil = Pulse(self._worker.settings.heartbeat, self._beat)

    def _beat(self) -> None:
        spawn(self._look_in())

    async def _look_in(self) -> None:
        if await Request(self._inbound.scope, self._inbound.receive).is_disconnected():
            self._client_left()
        else:
            await self._channel.heartbeat()

    def end(self) -> None:
        self._stop(wire.result_member({"resultType": "complete", "_meta": {SUBSCRIPTION_ID_META_KEY: self.request_id}}))

    def hear(self, position: Position, change: ServerEvent) -> None:
        """The kernel's handler filters and sends it."""

    def missed(self) -> None:
        self.end()


async def handle_listen(
    bus: SubscriptionBus, ctx: ServerRequestContext[Any, Any], params: SubscriptionsListenRequestParams
) -> SubscriptionsListenResult:
    """In the place of the SDK's default handler, which takes 1,024 streams at most, and 6 KiB more for each."""
    honored, meta = sdk.honored_subset(params.notifications), {SUBSCRIPTION_ID_META_KEY: ctx.request_id}
    uris = frozenset(honored.resource_subscriptions or ())
    backlog: list[ServerEvent] = []
    arrival = asyncio.get_running_loop().create_future()

    def hear(change: ServerEvent) -> None:
        if len(backlog) <= MAX_BACKLOG and event_matches(honored, uris, change):
            backlog.append(change)
            if not arrival.done():
                arrival.set_result(None)

    unsubscribe = bus.subscribe(hear)
    try:
        await ctx.session.send_notification(
            SubscriptionsAcknowledgedNotification(
                params=SubscriptionsAcknowledgedNotificationParams(notifications=honored, _meta=meta)
            ),
            ctx.request_id,
        )
        while True:
            await arrival
            changes, backlog, arrival = backlog, [], asyncio.get_running_loop().create_future()
            if len(changes) > MAX_BACKLOG:  # the reader is too slow: it must refetch
                return SubscriptionsListenResult(_meta=meta)
            for change in changes:
                await ctx.session.send_notification(event_to_notification(change, meta), ctx.request_id)
    finally:
        unsubscribe()
