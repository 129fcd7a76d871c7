"""One request and its answer, in any profile and either era."""

import asyncio
import contextlib
import logging
from collections.abc import Awaitable
from time import monotonic
from typing import Any

from mcp.server.runner import ServerRunner
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import InboundModernRoute
from mcp.shared.jsonrpc_dispatcher import handler_exception_to_error_data
from mcp_types import INTERNAL_ERROR, INVALID_REQUEST, ErrorData, JSONRPCRequest
from mcp_types.methods import SPEC_CLIENT_METHODS

from .. import metrics, sdk
from ..calls import idempotency
from ..calls.call import current_call
from ..outcomes import OUTCOME_UNKNOWN, UNAVAILABLE, OutcomeUnknown, Unavailable
from ..sessions.facts import LightConnection
from . import lifecycle, modern, wire
from .channel import Channel, current_channel
from .inbound import Inbound
from .reply import Pulse, Reply, Vigil, spawn
from .traffic import try_later
from .wire import Refusal

logger = logging.getLogger(__name__)

_WITHOUT_EFFECTS = frozenset(SPEC_CLIENT_METHODS) - {"tools/call"}

Answer = tuple[int, bytes]  # the HTTP status, and the response's result or error member


class Exchange:
    _route: InboundModernRoute | None = None
    _vigil: Pulse | None = None
    _tending: "asyncio.Task[None] | None" = None
    _answering: "asyncio.Task[None] | None" = None
    _attempt = ""  # set if this call is claimed
    _outcome = "cancelled"

    def __init__(self, inbound: Inbound, request: JSONRPCRequest) -> None:
        self.request_id = request.id
        self._inbound = inbound
        self._worker = inbound.worker
        self._request = request
        self._params = params = request.params or {}
        name = params.get("name") if request.method == "tools/call" else None
        self._tool = name if isinstance(name, str) else ""
        self._reply = Reply(inbound.send, inbound.accepts)
        self._channel = Channel(inbound, request.id, params, self._reply)
        self._scope = inbound.worker.new_cancel_scope()

    async def serve(self) -> None:
        inbound, traffic = self._inbound, self._worker.traffic
        traffic.admit_call(inbound.call, is_tied_here=inbound.is_tied_here)
        traffic.calls.add(self)
        try:
            await self._serve()
        finally:
            traffic.calls.remove(self)

    async def _serve(self) -> None:
        worker, started = self._worker, monotonic()
        if self._inbound.modern:
            self._route, self._facts = modern.classify(self._inbound, self._request)
        worker.traffic.watch_if_slow(self)
        call_token, channel_token = current_call.set(self._inbound.call), current_channel.set(self._channel)
        try:
            answer = None
            with self._scope:
                try:
                    answer = await self._answer()
                except Exception as error:
                    answer = self._failure(error)
            if answer and not self._scope.cancel_called:
                await self._channel.answer(*answer)
            elif self._answering:
                await self._answering
        finally:
            current_call.reset(call_token)
            current_channel.reset(channel_token)
            self._leave()
            worker.metrics.record(self._request.method, self._tool, self._outcome, monotonic() - started)

    async def _answer(self) -> Answer:
        inbound, worker, request = self._inbound, self._worker, self._request
        if not worker.ready.is_set():
            await worker.wait_until_ready()
        if worker.rate_limit and not inbound.call.was_tried:
            await self._take_from_rate_limit()
        if self._route:
            if self._tool and modern.may_declare_headers(inbound, self._tool):
                await modern.check_param_headers(inbound, request, self._route)
            connection = self._channel.alone(self._facts)
        elif worker.sessions is None:
            connection = self._channel.alone(inbound.sessionless_facts)
        else:
            connection = await self._join_session()

        if request.method in _WITHOUT_EFFECTS:
            return await self._run(connection)
        key = inbound.header(b"idempotency-key")
        may_rerun = bool(self._tool) and await worker.hosted.may_rerun(self._params)
        if key is None and (may_rerun or worker.claims is None or not inbound.call.may_be_retried):
            inbound.call.had_effect = not may_rerun
            return await self._run(connection)
        return await self._run_once(connection, key, may_rerun)

    async def _take_from_rate_limit(self) -> None:
        inbound, limit = self._inbound, self._worker.rate_limit
        assert limit is not None
        if seconds := await limit.seconds_to_wait(inbound.principal or (inbound.scope.get("client") or ("",))[0]):
            cause = f"over the limit of {limit.per_minute} requests a minute (MCP_REPLICAS_RATE_LIMIT)"
            raise try_later(inbound.call, 429, cause, seconds)

    async def _join_session(self) -> LightConnection:
        inbound, sessions = self._inbound, self._worker.sessions
        assert sessions is not None
        if self._request.method == "initialize":
            if self._reply.has_begun:
                raise Unavailable("Redis was too slow to start a session")
            id = lifecycle.new_session_id()
            self._reply.headers = inbound.session_headers(id)  # now, since a heartbeat may send them
            session = await lifecycle.begin(inbound, sessions, id, self._params)
        else:
            session = await inbound.find_session()
            self._reply.headers = inbound.session_headers(session.id)
            self._worker.traffic.session_calls.setdefault(session.id, set()).add(self)
        return self._channel.join(session)

    async def _run_once(self, connection: LightConnection, key: str | None, may_rerun: bool) -> Answer:
        inbound, call, claims = self._inbound, self._inbound.call, self._worker.claims
        if claims is None:
            raise MCPError(INVALID_REQUEST, "Idempotency-Key needs Redis (MCP_REPLICAS_REDIS_URL)")
        fingerprint = ""
        if key is not None:
            call.record, fingerprint = idempotency.identify(
                key, inbound.principal, self._request.method, self._params, inbound.modern
            )
        self._attempt = attempt = next(self._worker.names)
        has_started = is_finished = False
        try:
            if stored := await claims.claim(call, attempt, fingerprint, may_rerun=may_rerun):
                is_finished, self._outcome = True, "replayed"
                metrics.replays.labels("result").inc()
                return int(stored[:3]), stored[3:]
            has_started, call.had_effect = True, not may_rerun
            try:
                answer = await self._run(connection)
            except Exception as error:
                if may_rerun and isinstance(error, MCPError) and error.code in (UNAVAILABLE, OUTCOME_UNKNOWN):
                    raise  # a repeat can do better than this answer
                answer = self._failure(error)
            is_finished = True
            storing = claims.finish(call, attempt, b"%d%b" % answer, keyed=key is not None)
            if key is not None:  # a caller who has seen the result must be able to get it again
                await asyncio.wait([storing])
            return answer
        finally:
            if not is_finished:
                claims.give_up(call, attempt, has_started=has_started or call.was_tried)

    async def _run(self, connection: LightConnection) -> Answer:
        worker, method, session = self._worker, self._request.method, self._channel.session
        runner = ServerRunner(worker.hosted.kernel, connection, worker.lifespan_state)
        work: Awaitable[dict[str, Any]]
        if session and worker.sessions and method in lifecycle.METHODS:
            work = lifecycle.run(worker.sessions, runner, self._channel, method, self._request.params)
        else:
            work = sdk.on_request(runner, self._channel, method, self._request.params)
        try:
            result = await work
        finally:
            if session is None or session.connection is None:
                await connection.close()
        self._outcome = "tool_error" if result.get("isError") is True else "ok"
        return 200, wire.result_member(result)

    def _failure(self, cause: Exception) -> Answer:
        call = self._inbound.call
        self._outcome = "error"
        if self._request.method == "initialize":
            self._reply.headers = ()
        if isinstance(cause, Refusal):
            self._reply.headers = cause.headers
            if call.was_tried:
                cause.error.data = cause.error.data or {"outcome": "unknown"}
            return cause.status, wire.error_member(cause.error)
        if isinstance(cause, Unavailable) and (call.had_effect or call.was_tried):
            cause = OutcomeUnknown(f"{cause.cause}, and part of the call or an earlier attempt may have taken effect")
        error = handler_exception_to_error_data(cause)
        if error is None:
            logger.error("The handler for %r raised", self._request.method, exc_info=cause)
            error = ErrorData(code=INTERNAL_ERROR, message="Internal server error")
        self._outcome = {OUTCOME_UNKNOWN: "unknown", UNAVAILABLE: "unavailable"}.get(error.code, "error")
        return modern.status_of(error, self._request, self._route) if self._route else 200, wire.error_member(error)

    def watch(self) -> None:
        self._vigil = Vigil(self._inbound.receive, self._worker.settings.heartbeat, self._beat, self._client_left)

    def cancel(self, error: MCPError) -> None:
        self._stop(wire.error_member(error.error))

    def _stop(self, member: bytes) -> None:
        """Answers at once, since a sync tool cannot be interrupted."""
        if not self._scope.cancel_called:
            self._scope.cancel()
            self._channel.cancel_requested.set()
            self._answering = spawn(self._channel.answer(200, member))

    def _client_left(self) -> None:
        was_open, self._reply.is_open = self._reply.is_open, False
        if was_open and self._inbound.modern:
            self._scope.cancel()
            self._channel.cancel_requested.set()

    def _beat(self) -> None:
        spawn(self._channel.heartbeat())
        if self._tending is None or self._tending.done():
            self._tending = spawn(self._tend())

    async def _tend(self) -> None:
        """Keeps a long call's record and session alive."""
        worker, channel, call = self._worker, self._channel, self._inbound.call
        with contextlib.suppress(Unavailable):
            if worker.claims and not call.is_over:
                await worker.claims.renew(call, self._attempt)
            if worker.sessions and channel.session:
                # A question to a client that has left must not keep its session for ever.
                is_activity = self._reply.is_open or not channel.open_questions
                if not await worker.sessions.find(channel.session.id, self._inbound.principal, is_activity=is_activity):
                    worker.traffic.on_end(channel.session.id)

    def _leave(self) -> None:
        traffic = self._worker.traffic
        self._inbound.call.is_over = True
        self._channel.close()
        traffic.unwatched.discard(self)
        if self._vigil:
            self._vigil.stop()
            self._vigil = None
        if (session := self._channel.session) and (calls := traffic.session_calls.get(session.id)):
            calls.discard(self)
            if not calls:
                del traffic.session_calls[session.id]
