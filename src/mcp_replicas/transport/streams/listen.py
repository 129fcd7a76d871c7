"""A modern `subscriptions/listen` request: an exchange that is a stream."""

import asyncio
from typing import Any

import mcp_types as types
from mcp.server.context import ServerRequestContext
from mcp.server.subscriptions import SubscriptionBus
from mcp.shared.subscriptions import SUBSCRIPTION_ID_META_KEY, ServerEvent, event_matches, event_to_notification
from starlette.requests import Request

from ...execution import policy
from ...execution.idempotency import IdempotencyKey
from ...hosts import sdk
from ...sessions.changes import MAX_BACKLOG, Changes, Position
from .. import jsonrpc
from ..exchange import Exchange
from ..timers import Heartbeat, spawn


class ListenExchange(Exchange):
    """This exchange stays open, so it counts as a stream and not as a call. It ends if its worker misses a change."""

    async def listen_to(self, changes: Changes) -> None:
        if not self.request.accepts.sse:
            raise jsonrpc.Refusal(406, "subscriptions/listen needs Accept: text/event-stream")
        self.admission.check_room_for_stream(self.request.attempt)
        self.request.attempt.may_be_followed = False  # its client subscribes again if it is cut
        self.admission.streams.add(self)
        changes.listeners.add(self)
        try:
            await self.serve()
        finally:
            self.admission.streams.remove(self)
            changes.listeners.remove(self)

    def _admit(self) -> None:
        """It has been admitted as a stream."""

    def _policy(self, key: IdempotencyKey | None) -> policy.Policy:
        return policy.SUBSCRIPTION

    def start_heartbeat(self, interval: float) -> None:
        """There may be thousands, so each frees its request, and looks for a disconnect only at a heartbeat."""
        if self._response.has_begun:
            self.request.body, self.request.headers = b"", {}
        self._heartbeat = Heartbeat(interval, lambda: spawn(self._beat_unless_disconnected()))

    async def _beat_unless_disconnected(self) -> None:
        if await Request(self.request.scope, self.request.receive).is_disconnected():
            self._on_disconnect()
        else:
            await self._channel.heartbeat()

    def end(self) -> None:
        result = {"resultType": "complete", "_meta": {SUBSCRIPTION_ID_META_KEY: self.request_id}}
        self._stop_and_answer(200, jsonrpc.result_member(result))

    def on_change(self, position: Position, change: ServerEvent) -> None:
        """The kernel's handler filters and sends it."""

    def on_missed(self) -> None:
        self.end()


async def handle_listen(
    bus: SubscriptionBus, ctx: ServerRequestContext[Any, Any], params: types.SubscriptionsListenRequestParams
) -> types.SubscriptionsListenResult:
    """Takes the place of the SDK's default handler, which takes 1,024 streams at most, and 6 KiB more for each."""
    honored, meta = sdk.honored_subset(params.notifications), {SUBSCRIPTION_ID_META_KEY: ctx.request_id}
    uris = frozenset(honored.resource_subscriptions or ())
    backlog: list[ServerEvent] = []
    arrival = asyncio.get_running_loop().create_future()

    def on_change(change: ServerEvent) -> None:
        if len(backlog) <= MAX_BACKLOG and event_matches(honored, uris, change):
            backlog.append(change)
            if not arrival.done():
                arrival.set_result(None)

    unsubscribe = bus.subscribe(on_change)
    try:
        await ctx.session.send_notification(
            types.SubscriptionsAcknowledgedNotification(
                params=types.SubscriptionsAcknowledgedNotificationParams(notifications=honored, _meta=meta)
            ),
            ctx.request_id,
        )
        while True:
            await arrival
            changes, backlog, arrival = backlog, [], asyncio.get_running_loop().create_future()
            if len(changes) > MAX_BACKLOG:  # the reader is too slow: it must refetch
                return types.SubscriptionsListenResult(_meta=meta)
            for change in changes:
                await ctx.session.send_notification(event_to_notification(change, meta), ctx.request_id)
    finally:
        unsubscribe()
