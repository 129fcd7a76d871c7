"""One request and its answer, in any profile and either era."""

import asyncio
import contextlib
from time import monotonic

from mcp.server.runner import ServerRunner
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import InboundModernRoute
from mcp_types import JSONRPCRequest
from mcp_types.methods import SPEC_CLIENT_METHODS

from ..execution.attempt import current_call
from ..hosts import sdk
from ..hosts.connection import LightConnection
from ..outcomes import OutcomeUnknown, Unavailable
from . import lifecycle, modern, wire
from .answer import Answer, of_failure, of_result
from .channel import Channel
from .inbound import Inbound
from .once import run_once
from .outbound import current_channel
from .reply import Pulse, Reply, Vigil, spawn
from .wire import Refusal

_WITHOUT_EFFECTS = frozenset(SPEC_CLIENT_METHODS) - {"tools/call"}


class Exchange:
    _has_started = False
    _route: InboundModernRoute | None = None
    _vigil: Pulse | None = None
    _tending: "asyncio.Task[None] | None" = None
    _answering: "asyncio.Task[None] | None" = None

    def __init__(self, inbound: Inbound, request: JSONRPCRequest) -> None:
        self.request_id = request.id
        self.caller = inbound.call.caller
        self.arrived_at = monotonic()
        self.born_at_ms = inbound.call.deadline - inbound.worker.settings.record_seconds * 1000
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
        worker = self._worker
        if self._inbound.modern:
            self._route, self._facts = modern.classify(self._inbound, self._request)
        worker.traffic.watch_if_slow(self)
        call_token, channel_token = current_call.set(self._inbound.call), current_channel.set(self._channel)
        answer = None
        try:
            with self._scope:
                try:
                    answer = await self._answer()
                except Exception as error:
                    answer = self._failure(error)
            if answer and not self._scope.cancel_called:
                await self._channel.answer(answer.status, answer.member)
            elif self._answering:
                await self._answering
        finally:
            current_call.reset(call_token)
            current_channel.reset(channel_token)
            self._leave()
            outcome = answer.outcome if answer else "cancelled"
            worker.metrics.record(self._request.method, self._tool, outcome, monotonic() - self.arrived_at)

    async def _answer(self) -> Answer:
        inbound, worker, request = self._inbound, self._worker, self._request
        if not worker.ready.is_set():
            await worker.wait_until_ready()
        if worker.rate_limit:
            await inbound.take_from_rate_limit("requests")
        if self._route:
            if self._tool and modern.may_declare_headers(inbound, self._tool):
                await modern.check_param_headers(inbound, request, self._route)
            connection = self._channel.alone(self._facts)
        elif worker.sessions is None:
            connection = self._channel.alone(inbound.sessionless_facts)
        else:
            connection = await self._join_session()

        call = inbound.call
        if request.method in _WITHOUT_EFFECTS:
            call.may_rerun, call.is_journaled = True, call.may_be_retried
            return await self._run(connection)
        is_keyed = b"idempotency-key" in inbound.headers
        call.may_rerun = bool(self._tool) and worker.hosted.may_rerun(self._tool)
        if is_keyed or call.may_be_retried:
            if inbound.is_tied_here:
                call.may_rerun = False  # the session's state is in memory, which keeps no record of writes
            call.is_journaled = call.may_rerun
        if is_keyed or (call.may_be_retried and worker.claims and not call.may_rerun):
            return await run_once(inbound, request, lambda: self._run(connection))
        return await self._run(connection)

    async def _join_session(self) -> LightConnection:
        inbound, sessions = self._inbound, self._worker.sessions
        assert sessions is not None
        if self._request.method == "initialize":
            if self._reply.has_begun:
                raise Unavailable("Redis was too slow to start a session")
            id = lifecycle.new_session_id()
            self._reply.headers = inbound.session_headers(id)  # now, since a heartbeat may send them
            return self._channel.join(await lifecycle.begin(inbound, sessions, id, self._params))
        session = await inbound.find_session()
        self._reply.headers = inbound.session_headers(session.id)
        connection = self._channel.join(session)
        self._worker.traffic.session_calls.setdefault(session.id, set()).add(self)
        if self._worker.cancellations.may_apply_to(session.id, self):
            await self._worker.cancellations.apply_to(session.id, self)
        return connection

    async def _run(self, connection: LightConnection) -> Answer:
        call, replays = self._inbound.call, self._worker.replays
        try:
            # A tool's replay starts now. That of any other method starts if it uses state, so it needs no Redis.
            if replays and self._tool and call.is_journaled:
                if replay := replays.of(call):
                    await replay.begin()
                replays.add(call)
            answer = await self._dispatch(connection)
            if call.replay and answer.outcome != "unknown":
                await call.replay.close()
            return answer
        except OutcomeUnknown as error:
            return self._failure(error)
        finally:
            if replays and self._scope.cancel_called:
                replays.remove_at_deadline(call)
            elif replays:
                replays.remove(call)
            await self._channel.release(connection)

    async def _dispatch(self, connection: LightConnection) -> Answer:
        worker, channel, method = self._worker, self._channel, self._request.method
        runner = ServerRunner(worker.hosted.kernel, connection, worker.lifespan_state)
        self._has_started = True
        if not self._inbound.call.may_rerun:
            self._inbound.call.effects += 1  # the tool itself
        try:
            if channel.session and worker.sessions and method in lifecycle.METHODS:
                return of_result(await lifecycle.run(worker.sessions, runner, channel, method, self._request.params))
            return of_result(await sdk.on_request(runner, channel, method, self._request.params))
        except Exception as error:
            return self._failure(error)

    def _failure(self, cause: Exception) -> Answer:
        if isinstance(cause, Refusal) or self._request.method == "initialize":  # these name no session
            self._reply.headers = cause.headers if isinstance(cause, Refusal) else ()
        route = self._route
        return of_failure(
            cause, self._inbound.call, lambda error: modern.status_of(error, self._request, route) if route else 200
        )

    def watch(self) -> None:
        self._vigil = Vigil(self._inbound.receive, self._worker.settings.heartbeat, self._beat, self._client_left)

    def cancel(self, error: MCPError) -> None:
        self._stop(wire.error_member(error.error))

    def _stop(self, member: bytes, status: int = 200) -> None:
        """Answers at once, since a sync tool cannot be interrupted."""
        if not self._scope.cancel_called:
            self._scope.cancel()
            self._channel.cancel_requested.set()
            self._answering = spawn(self._channel.answer(status, member))

    def _client_left(self) -> None:
        was_open, self._reply.is_open = self._reply.is_open, False
        if was_open and self._inbound.modern:
            self._scope.cancel()
            self._channel.cancel_requested.set()

    @property
    def is_abandoned(self) -> bool:
        """Waiting for an answer from a client that has left, and may never come back."""
        return not self._reply.is_open and self._channel.open_questions > 0

    def _is_better_off_elsewhere(self) -> bool:
        """Whether it is held up by this worker's lost Redis, and another replica could still take it."""
        call = self._inbound.call
        if self._reply.has_begun or not self._inbound.should_be_handed_back:
            return False
        return not self._has_started or (call.may_rerun and not (self._tool and call.journal.is_empty))

    def _beat(self) -> None:
        if self._is_better_off_elsewhere():  # a heartbeat would tie it to this replica
            # nginx takes 503 to mean that nothing ran, and 502 that something may have.
            error = self._inbound.call.verdict_on(Unavailable("this replica has lost Redis"))
            self._stop(wire.error_member(error.error), 502 if self._has_started else 503)
            return
        if self.is_abandoned:
            self._worker.traffic.abandoned[self] = None
        spawn(self._channel.heartbeat())
        if self._tending is None or self._tending.done():
            self._tending = spawn(self._tend())

    async def _tend(self) -> None:
        """Keeps a long call's record and session alive."""
        worker, channel, call = self._worker, self._channel, self._inbound.call
        with contextlib.suppress(Unavailable):
            if worker.claims:
                await worker.claims.renew(call)
            if worker.sessions and channel.session:
                id, owner = channel.session.id, self._inbound.principal
                if not await worker.sessions.find(id, owner, is_activity=not self.is_abandoned):
                    worker.traffic.on_end(id)

    def _leave(self) -> None:
        traffic = self._worker.traffic
        # A cancelled call may be replayed, so what its threads still write must stay within its record.
        self._inbound.call.may_outlive_record = not (self._inbound.call.may_rerun and self._scope.cancel_called)
        traffic.abandoned.pop(self, None)
        self._channel.close()
        traffic.unwatched.discard(self)
        if self._vigil:
            self._vigil.stop()
            self._vigil = None
        if (session := self._channel.session) and (calls := traffic.session_calls.get(session.id)):
            calls.discard(self)
            self._worker.cancellations.note_finished(session.id, self.request_id)
            if not calls:
                del traffic.session_calls[session.id]
