"""Skips the SDK's tracing middleware while no tracer is configured: it costs as much as the rest of a call."""

from collections.abc import Awaitable
from typing import Any

from mcp.server import Server
from mcp.server.context import CallNext, HandlerResult, ServerMiddleware, ServerRequestContext
from opentelemetry.trace import ProxyTracerProvider, get_tracer_provider

from .sdk import OpenTelemetryMiddleware


def make_lazy(kernel: Server[Any]) -> None:
    kernel.middleware[:] = [_lazy(m) if type(m) is OpenTelemetryMiddleware else m for m in kernel.middleware]


def _lazy(trace: ServerMiddleware[Any]) -> Any:
    def middleware(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> Awaitable[HandlerResult]:
        return call_next(ctx) if type(get_tracer_provider()) is ProxyTracerProvider else trace(ctx, call_next)

    return middleware
