"""The checks of protocol 2026-07-28, where a request's headers must agree with its body."""

from typing import Any

from mcp.shared.inbound import (
    ERROR_CODE_HTTP_STATUS,
    X_MCP_HEADER_KEY,
    InboundLadderRejection,
    InboundModernRoute,
    classify_inbound_request,
    find_duplicated_routing_header,
)
from mcp_types import HEADER_MISMATCH, ErrorData, JSONRPCError, JSONRPCRequest

from .. import sdk
from .inbound import Inbound
from .wire import Refusal

_ROUTING = [(name, name.encode()) for name in ("mcp-protocol-version", "mcp-method", "mcp-name")]
_MAX_SCHEMAS = 10_000

# By id; holding the schema keeps its id from being reused.
_schemas_without_headers: dict[int, Any] = {}


def classify(inbound: Inbound, request: JSONRPCRequest) -> InboundModernRoute:
    headers, raw = inbound.headers, inbound.scope["headers"]
    if len(headers) != len(raw) and (name := find_duplicated_routing_header(inbound.as_request().headers.items())):
        raise Refusal(400, f"{name} header appears more than once", code=HEADER_MISMATCH)
    declared = inbound.worker.hosted.kernel.get_method(request.method)
    route = classify_inbound_request(
        {"method": request.method, "params": request.params},
        headers={name: headers[key].decode("latin-1") for name, key in _ROUTING if key in headers},
        name_param=declared.name_param if declared else None,
    )
    if isinstance(route, InboundLadderRejection):
        raise Refusal.of(route)
    return route


def may_declare_headers(inbound: Inbound, tool: str) -> bool:
    """The SDK walks a tool's whole schema on each call. Few declare `Mcp-Param-*` headers, so remember that."""
    lookup = inbound.worker.hosted.kernel.get_tool_input_schema
    try:
        schema = lookup(tool) if lookup else None
    except Exception:
        return True  # the SDK's check logs it
    if id(schema) in _schemas_without_headers:
        return False
    if schema is None or X_MCP_HEADER_KEY in repr(schema):
        return True
    if len(_schemas_without_headers) >= _MAX_SCHEMAS:
        _schemas_without_headers.clear()
    _schemas_without_headers[id(schema)] = schema
    return False


async def check_param_headers(inbound: Inbound, request: JSONRPCRequest, route: InboundModernRoute) -> None:
    worker = inbound.worker
    if rejection := await sdk.param_header_rejection(
        worker.hosted.kernel, inbound.as_request(), request, route, worker.lifespan_state
    ):
        raise Refusal.of(rejection)


def status_of(error: ErrorData, request: JSONRPCRequest, route: InboundModernRoute) -> int:
    is_handlers = sdk.is_handler_error(JSONRPCError(jsonrpc="2.0", id=request.id, error=error), request, route)
    return 200 if is_handlers else ERROR_CODE_HTTP_STATUS.get(error.code, 200)
