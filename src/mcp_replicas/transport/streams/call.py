"""How a call's events and result get to its client, once it has events or is slow.

nginx cannot fail over once a response has begun. So a worker behind the bundled nginx never streams a call's response
itself. It first *holds* the events for a moment, and if the call ends meanwhile it sends them with the result in one
write. Otherwise it *hands the response over*: it ends its own part with a ticket, and writes the rest to the call's
log. nginx fills the response from that log, through legs (leg.py), which any worker can serve.

Without that nginx, or without Redis, the worker streams *directly*. In a session it then keeps a copy in the log, for a
client that resumes the stream.
"""

import asyncio
import math
from base64 import urlsafe_b64encode
from time import monotonic, time
from typing import NamedTuple, Protocol

from mcp_types import RequestId
from pydantic_core import to_json

from ...execution.attempt import Phase
from ...execution.log import Batcher, CallLogs, LogUse, LogWriter
from ...outcomes import Unavailable
from ...redis.client import RedisClient
from ...sessions.session import Session
from ..request import HttpRequest
from ..response import ResponseWriter, priming_event, sse_event
from ..stamp import Ticket
from ..timers import spawn

EVENT_HOLD_SECONDS = 0.2  # from the call's start
_HOLD_STEP = 0.025
HELD_BYTES = 256 * 2**10
# nginx buffers this much of a response. A larger result would keep a slow client tied to the worker that sends it.
LARGEST_DIRECT_RESULT = 2 * 2**20
# A handler that emits in a tight loop gives way to the log, and to other calls, after this many bytes.
YIELD_BYTES = 32 * 2**10


def stream_name(call_id: str, request_id: RequestId) -> str:
    """An event's id is this and `.<offset>`. With the request's id in it, a stream whose worker and log are both gone
    can still end with an error that the client can match to its call."""
    encoded = urlsafe_b64encode(to_json(request_id)).decode()
    return f"{call_id}.{encoded if len(encoded) <= 200 else ''}"


class StreamParts(NamedTuple):
    """This is what all of a worker's call streams share. `overdue_seconds` is explained in `Settings`."""

    logs: CallLogs
    redis: RedisClient | None
    overdue_seconds: float
    batcher: Batcher

    @property
    def is_redis_down(self) -> bool:
        return self.redis is not None and self.redis.is_down

    @property
    def has_redis(self) -> bool:
        return self.redis is not None and not self.redis.is_down


class StreamedCall(Protocol):
    """This is a running call, as its stream sees it."""

    request: HttpRequest
    request_id: RequestId
    arrived_at: float

    def watch_connection(self) -> None:
        """Starts to look for a disconnect, if it does not yet."""

    def hand_back(self) -> bool:
        """Gives the call back to nginx if this worker has lost Redis and another may run it. Returns whether it did."""

    def on_client_left(self) -> None:
        """The client has closed a response that was handed over."""

    def stop_handler(self) -> None:
        """Nothing that this attempt sends can reach the client any more."""


class CallStream:
    """This sends one attempt's events, and then its answer, in one of the ways that the module describes.

    Its owner must end it with `finish` or `abandon`.
    """

    def __init__(
        self, parts: StreamParts, call: StreamedCall, response: ResponseWriter, session: Session | None
    ) -> None:
        self._parts = parts
        self._call = call
        self._attempt = call.request.attempt
        self._response = response
        self._session = session
        self._name = stream_name(self._attempt.call_id, call.request_id) if session else ""
        self._log: LogWriter | None = None
        self._held: list[tuple[bytes, str]] = []  # each event's payload, and its id if it is a question
        # Rounded up, so that calls which arrive at about the same time share their round trips to Redis.
        self._hold_until = math.ceil((call.arrived_at + EVENT_HOLD_SECONDS) / _HOLD_STEP) * _HOLD_STEP
        self._hold_timer: asyncio.TimerHandle | None = None
        self._beginning: asyncio.Task[None] | None = None
        self._has_begun = False  # the beginning is over, and nothing is held any more
        self._bytes_since_yield = 0
        self._progress = -math.inf  # the latest that this attempt has reported
        self._earlier_progress = -math.inf  # the highest that earlier attempts have

    @property
    def has_client(self) -> bool:
        """Whether a client is reading the call's own response."""
        return self._response.is_open or (self._log is not None and self._log.delivery == "followed")

    @property
    def can_reach_client(self) -> bool:
        """Whether an event would reach the client, now or when it resumes the stream."""
        return self.has_client or self.is_overdue or (self._log is not None and self._session is not None)

    @property
    def is_overdue(self) -> bool:
        """Whether nginx may have given up on this attempt's connection, and be waiting on another for the result."""
        attempt = self._attempt
        is_silent = attempt.may_be_followed and not self._response.has_begun
        return is_silent and time() > attempt.born_at + self._parts.overdue_seconds

    async def report_progress(self, payload: bytes, progress: float) -> None:
        """A second run is silent until it has passed the first, since progress must rise."""
        if not progress <= self._earlier_progress:
            self._progress = progress
            await self.emit(payload)

    async def emit(self, payload: bytes, question: str = "") -> None:
        """An event takes its place before any wait, so those of concurrent tasks keep their order."""
        if not self._has_begun:
            await self._hold(payload, question)
            return
        if not (self._log and self._log.has_question(question)):  # an earlier attempt may have sent it
            await self._send([(payload, question)])
        await self._give_way(len(payload))

    def forget_question(self, id: str) -> None:
        if self._log:
            self._log.forget_question(id)

    async def heartbeat(self) -> None:
        if self._beginning is None:
            # An attempt that has not got to its handler cannot hand over yet, and once it streams directly it cannot
            # follow an owner's log. So it stays silent: without Redis, for as long as nginx allows.
            may_wait = self._parts.has_redis or not self.is_overdue
            is_early = self._attempt.may_be_followed and not self._attempt.has_run and may_wait
            if is_early or self._attempt.dead_owner is not None:
                return
            await self.begin()
        if self._has_begun and not self._attempt.is_followed and self._attempt.phase is not Phase.CANCELLED:
            await self._send([])
            await self._response.heartbeat()
        if self._log:
            self._log.touch()

    async def disconnect(self) -> None:
        """Ends the response, so that the client resumes the stream."""
        if self._beginning is None:
            self._attempt.may_be_followed = False
        await self.begin()
        if self._log and self._attempt.is_followed:
            self._log.add("close")
        else:
            await self._send([])
            await self._response.write(b"", is_last=True)

    async def finish(self, status: int, body: bytes) -> None:
        """Returns once the answer is on its way to the client, or stored for it."""
        is_unsent = not (self._response.has_begun or self._attempt.is_followed)
        if status in (502, 503) and is_unsent:  # for nginx to try again
            self.abandon()
            await self._response.finish(status, body)
            return
        is_worth_a_log = status == 200 and (len(body) > LARGEST_DIRECT_RESULT or self.is_overdue)
        if self._beginning or (is_worth_a_log and self._can_hand_over):
            await self.begin()
        elif self._held:
            held, self._held = self._held, []
            await self._response.finish_stream(b"".join(sse_event(payload) for payload, _ in held) + sse_event(body))
            return
        self._held = []
        self._note_delivery()
        event_id = self._id_at(self._log.finish(body)) if self._log else ""
        is_sent = self._response.is_open
        await self._response.finish(status, body, event_id)
        if self._log and not is_sent:
            await self._log.until_stored()

    def break_off(self, body: bytes) -> None:
        """For a handler that its own server has stopped, with no time for an answer. It must not run again."""
        if self._log:
            self._log.finish(body)

    def abandon(self) -> None:
        """Unless there has been an answer, this tells any follower that none will come from this attempt."""
        self._held = []
        self._attempt.may_be_followed = False
        if self._hold_timer:
            self._hold_timer.cancel()
        if self._log:
            self._log.abandon()

    async def abandon_and_wait(self) -> None:
        """The worker may be about to exit."""
        if self._beginning:
            await self.begin()
        self.abandon()
        if self._log and self._attempt.is_followed:
            await self._log.until_stored(1)

    async def hand_over_if_overdue(self) -> None:
        """Comes before the claim ends. nginx's retry would otherwise take the record's result, without the events."""
        if self.is_overdue and self._can_hand_over:
            await self.begin()

    async def continue_log(self) -> None:
        """For an attempt that replaces a dead owner. It must know what the client has been sent before it starts."""
        await self.begin()
        if not (self._log and self._attempt.is_followed):
            raise Unavailable("this replica has lost Redis")
        self._earlier_progress = self._log.progress

    async def follow_owner(self) -> None:
        """Hands the response over for nginx to follow another attempt."""
        await self._hand_over()

    async def begin(self) -> None:
        """Stops holding, and chooses between handing over and streaming directly."""
        self._beginning = self._beginning or spawn(self._begin())
        await asyncio.shield(self._beginning)

    async def _hold(self, payload: bytes, question: str) -> None:
        self._held.append((payload, question))
        self._bytes_since_yield += len(payload)
        seconds_left = self._hold_until - monotonic()
        is_time = seconds_left <= 0 or self._bytes_since_yield > HELD_BYTES or self._beginning is not None
        if question or is_time or not self._can_hand_over:
            await self.begin()
        elif self._hold_timer is None:
            self._hold_timer = asyncio.get_running_loop().call_later(seconds_left, self._stop_holding)

    def _stop_holding(self) -> None:
        if self._held and self._beginning is None:
            self._beginning = spawn(self._begin())

    @property
    def _can_hand_over(self) -> bool:
        attempt = self._attempt
        is_safe = self._parts.has_redis or attempt.may_be_followed_without_redis
        return attempt.may_be_followed and attempt.has_run and is_safe

    async def _begin(self) -> None:
        await self._choose_way()
        while self._held:  # emitted meanwhile
            held, self._held = self._held, []
            await self._send(held)
        self._has_begun = True
        if self._log:
            self._log.flush()

    async def _choose_way(self) -> None:
        held, self._held = self._held, []
        if not self._can_hand_over:
            self._attempt.may_be_followed = False
            if self._attempt.dead_owner is None and not self._call.hand_back():
                await self._send(held)
            return
        self._call.watch_connection()  # if the client has left already, no leg will come to say so
        log = self._start_log("followed")
        events = self._log_all(held)
        while not log.is_open and self._parts.has_redis:
            await log.until_open(EVENT_HOLD_SECONDS)
        if (log.is_open or self._attempt.may_be_followed_without_redis) and (self._response.is_open or self.is_overdue):
            await self._hand_over()
            if log.is_lost:
                self._call.stop_handler()
            return
        self._attempt.may_be_followed = False
        log.delivery = "sent" if self._response.is_open else "unsent"
        if self._attempt.dead_owner is None and not self._call.hand_back() and self._response.accepts.sse:
            await self._response.write(self._priming() + events or b": ping\n\n")

    async def _hand_over(self) -> None:
        attempt, is_sse = self._attempt, self._response.accepts.sse
        attempt.is_followed = True
        self._call.request.hide_disconnect()
        has_event_ids = is_sse and self._session is not None
        ticket = Ticket(
            attempt.record, attempt.caller, self._call.request_id, is_sse, has_event_ids, attempt.policy.may_rerun
        )
        await self._response.hand_over(ticket.as_header(), self._priming() if self._log else b"")

    def _start_log(self, delivery: LogUse) -> LogWriter:
        self._attempt.has_log = True
        session_id = self._session.id if self._session else ""
        self._log = LogWriter(
            self._parts.logs, self._attempt, session_id, delivery, self._call.on_client_left, self._lost
        )
        return self._log

    def _lost(self) -> None:
        if self._attempt.is_followed:
            self._call.stop_handler()

    async def _send(self, events: list[tuple[bytes, str]]) -> None:
        priming = b""
        needs_log = self._session is not None and self._response.accepts.sse and self._response.is_open
        if self._log is None and needs_log and self._attempt.has_run:
            self._start_log("sent").touch()
            priming = self._priming()
        self._note_delivery()
        text = priming + self._log_all(events)
        if self._log and not self._attempt.is_followed:
            self._log.flush()  # a client that is cut off may resume at once
        if text:
            await self._response.write(text)

    def _note_delivery(self) -> None:
        if self._log and self._log.delivery == "sent" and not self._response.is_open:
            self._log.delivery = "unsent"

    def _log_all(self, events: list[tuple[bytes, str]]) -> bytes:
        """Returns them as the text of a direct stream."""
        log, texts = self._log, []
        for payload, question in events:
            offset = log.add("question" if question else "event", payload, question) if log else 0
            if self._response.is_open:
                texts.append(sse_event(payload, self._id_at(offset) if log else ""))
        if log:
            log.progress = max(log.progress, self._progress)
        return b"".join(texts)

    def _id_at(self, offset: int) -> str:
        return f"{self._name}.{offset}" if self._name else ""

    def _priming(self) -> bytes:
        if self._session is None or not self._response.accepts.sse:
            return b""
        return priming_event(self._id_at(0), self._session.client.version)

    async def _give_way(self, size: int) -> None:
        """A handler may go on to block the event loop, so an event that comes after a pause is stored before that."""
        self._bytes_since_yield += size
        if self._bytes_since_yield > YIELD_BYTES:
            self._bytes_since_yield = 0
            await asyncio.sleep(0)
            if self._log and (self._attempt.is_followed or not self._parts.is_redis_down):
                await self._log.until_stored()
        elif self._log and self._attempt.is_followed and self._parts.batcher.add(self._log):
            await self._log.until_stored(EVENT_HOLD_SECONDS)
