"""Requests from server to client: elicitation, sampling, roots, ping. The answer may land on any worker."""

import asyncio
import contextlib
import re
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

import anyio
from mcp.shared.dispatcher import CallOptions, ProgressFnT
from mcp.shared.exceptions import MCPError, RequestTimeoutError
from mcp_types import REQUEST_TIMEOUT, ErrorData, JSONRPCError, JSONRPCResponse, ProgressNotificationParams

from .. import sdk
from ..sessions.signals import Kind, Signals, worker_of
from . import wire
from .reply import spawn

Emit = Callable[[bytes], Awaitable[None]]

_OUR_ID = re.compile(r"[0-9a-f]{16}\.\d{1,20}")


class Questions:
    def __init__(self, signals: Signals, names: Iterator[str]) -> None:
        self._signals = signals
        self._names = names
        self._open: dict[tuple[str, str], tuple[asyncio.Future[dict[str, Any]], ProgressFnT | None]] = {}
        signals.handlers.update({"answer": self._on_answer, "progress": self._on_progress})

    async def ask(
        self, session_id: str, emit: Emit, method: str, params: Mapping[str, Any] | None, options: CallOptions
    ) -> dict[str, Any]:
        id = next(self._names)
        answer: asyncio.Future[dict[str, Any]] = asyncio.get_running_loop().create_future()
        self._open[session_id, id] = answer, options.get("on_progress")
        params = dict(params or {})
        try:
            with sdk.send_span(method, params) as span:
                span.start_attempt(id)
                progress = {"progressToken": id} if "on_progress" in options else {}
                if meta := {**(params.get("_meta") or {}), **progress, **span.trace_context()}:
                    params["_meta"] = meta
                await emit(wire.outgoing(method, params or None, id=id))
                with anyio.move_on_after(options.get("timeout")):
                    message = await answer
                if answer.cancelled():
                    raise RequestTimeoutError(REQUEST_TIMEOUT, f"Request {method!r} timed out")
                span.response = outcome = ErrorData(**message["error"]) if "error" in message else message["result"]
        finally:
            del self._open[session_id, id]
            if answer.cancelled() and options.get("cancel_on_abandon", True):
                with anyio.move_on_after(1, shield=True):
                    await emit(wire.outgoing("notifications/cancelled", {"requestId": id}))
        if isinstance(outcome, ErrorData):
            raise MCPError.from_error_data(outcome)
        return dict(outcome)

    async def route_answer(self, session_id: str, message: JSONRPCResponse | JSONRPCError) -> None:
        await self._route("answer", session_id, message.id, message.model_dump())

    async def route_progress(self, session_id: str, params: Mapping[str, Any]) -> None:
        await self._route("progress", session_id, params.get("progressToken"), params)

    async def _route(self, kind: Kind, session_id: str, id: object, detail: Any) -> None:
        if isinstance(id, str) and _OUR_ID.fullmatch(id):
            await self._signals.tell(worker_of(id), kind, session_id, detail)

    def _on_answer(self, session_id: str, message: dict[str, Any]) -> None:
        answer, _ = self._open.get((session_id, message["id"]), (None, None))
        if answer and not answer.done():
            answer.set_result(message)

    def _on_progress(self, session_id: str, params: dict[str, Any]) -> None:
        _, on_progress = self._open.get((session_id, params["progressToken"]), (None, None))
        if on_progress:
            with contextlib.suppress(ValueError):
                report = ProgressNotificationParams.model_validate(params)
                spawn(_report(on_progress, report))


async def _report(on_progress: ProgressFnT, report: ProgressNotificationParams) -> None:
    await on_progress(report.progress, report.total, report.message)
