"""*Server requests* go from server to client: elicitation, sampling, roots, ping. The answer may land on any worker."""

import asyncio
import contextlib
import re
from collections.abc import Iterator, Mapping
from typing import Any, Protocol

import anyio
import mcp_types as types
from mcp.shared.dispatcher import CallOptions, ProgressFnT
from mcp.shared.exceptions import MCPError, RequestTimeoutError

from ..hosts import sdk
from ..outcomes import Unavailable
from ..sessions.session import Sessions
from ..sessions.signals import Delivery, ReplyKind, Signals, worker_of
from . import jsonrpc
from .timers import spawn

_OUR_ID = re.compile(r"[0-9a-f]{16}\.\d{1,20}")
_NO_ROOM = "there is no room in this caller's share of MCP_REPLICAS_RECORD_BYTES"


class Emit(Protocol):
    """This is a way to the client: a call's response, or the session's GET stream."""

    async def __call__(self, payload: bytes, server_request: str = "") -> None:
        """Sends a message to the client. `server_request` is its id, if it is a request."""


class ServerRequests:
    """This sends a worker's requests to clients, and passes each reply that arrives here to the worker that waits."""

    def __init__(self, store: Sessions, signals: Signals, names: Iterator[str]) -> None:
        self._store = store
        self._signals = signals
        self._names = names
        self._open: dict[tuple[str, str], tuple[asyncio.Future[dict[str, Any]], ProgressFnT | None]] = {}
        signals.handlers.update({"answer": self._on_answer, "progress": self._on_progress})

    async def ask(
        self,
        session_id: str,
        emit: Emit,
        method: str,
        params: Mapping[str, Any] | None,
        options: CallOptions,
    ) -> dict[str, Any]:
        id = next(self._names)
        answer: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._open[session_id, id] = answer, options.get("on_progress")
        params, wants_progress = dict(params or {}), "on_progress" in options
        try:
            with sdk.send_span(method, params) as span:
                span.start_attempt(id)
                progress = {"progressToken": id} if wants_progress else {}
                meta = {**(params.get("_meta") or {}), **progress, **span.trace_context()}
                if meta:
                    params["_meta"] = meta
                request = jsonrpc.outgoing(method, params or None, id=id)
                if not await self._store.open_server_request(session_id, id, len(request), wants_progress):
                    raise Unavailable(f"{method!r} was not sent, since {_NO_ROOM}")
                await emit(request, id)
                with anyio.move_on_after(options.get("timeout")):
                    message = await answer
                if answer.cancelled():
                    raise RequestTimeoutError(types.REQUEST_TIMEOUT, f"Request {method!r} timed out")
                outcome = types.ErrorData(**message["error"]) if "error" in message else message["result"]
                span.response = outcome
        finally:
            del self._open[session_id, id]
            self._store.close_server_request(session_id, id)
            if answer.cancelled() and options.get("cancel_on_abandon", True):
                with anyio.move_on_after(1, shield=True):
                    await emit(jsonrpc.outgoing("notifications/cancelled", {"requestId": id}))
        if isinstance(outcome, types.ErrorData):
            raise MCPError.from_error_data(outcome)
        return dict(outcome)

    async def route_answer(self, session_id: str, message: types.JSONRPCResponse | types.JSONRPCError) -> bool:
        """Returns whether a request was waiting for it."""
        delivery = await self._route("answer", session_id, message.id, message.model_dump())
        if delivery is Delivery.NO_ROOM:  # clients do not send an answer again, so the handler must not go on waiting
            error = {"code": types.INTERNAL_ERROR, "message": f"The client's answer was dropped, since {_NO_ROOM}"}
            await self._route("answer", session_id, message.id, {"id": message.id, "error": error})
        return delivery is not Delivery.UNASKED

    async def route_progress(self, session_id: str, params: Mapping[str, Any]) -> None:
        await self._route("progress", session_id, params.get("progressToken"), params)

    async def _route(self, kind: ReplyKind, session_id: str, id: object, detail: Any) -> Delivery:
        if not (isinstance(id, str) and _OUR_ID.fullmatch(id)):
            return Delivery.UNASKED
        if worker_of(id) != self._signals.worker:
            return await self._signals.reply(kind, session_id, id, detail)
        if (session_id, id) not in self._open:
            return Delivery.UNASKED
        self._signals.handlers[kind](session_id, detail)
        return Delivery.AWAITED

    def _on_answer(self, session_id: str, message: dict[str, Any]) -> None:
        answer, _ = self._open.get((session_id, message["id"]), (None, None))
        if answer and not answer.done():
            answer.set_result(message)

    def _on_progress(self, session_id: str, params: dict[str, Any]) -> None:
        _, on_progress = self._open.get((session_id, params["progressToken"]), (None, None))
        if on_progress:
            with contextlib.suppress(ValueError):
                report = types.ProgressNotificationParams.model_validate(params)
                spawn(_report(on_progress, report))


async def _report(on_progress: ProgressFnT, report: types.ProgressNotificationParams) -> None:
    await on_progress(report.progress, report.total, report.message)
