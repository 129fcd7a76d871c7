"""The checks of protocol 2026-07-28, where a request's headers must agree with its body."""

import functools
from typing import Any

from mcp.server.connection import Connection
from mcp.shared.inbound import (
    ERROR_CODE_HTTP_STATUS,
    NAME_BEARING_METHODS,
    X_MCP_HEADER_KEY,
    InboundLadderRejection,
    InboundModernRoute,
    classify_inbound_request,
    find_duplicated_routing_header,
)
from mcp_types import (
    CLIENT_CAPABILITIES_META_KEY,
    CLIENT_INFO_META_KEY,
    HEADER_MISMATCH,
    PROTOCOL_VERSION_META_KEY,
    ErrorData,
    JSONRPCError,
    JSONRPCRequest,
)
from pydantic_core import from_json, to_json

from ..hosts import sdk
from ..hosts.connection import CACHED_BYTES, Facts
from .inbound import Inbound
from .wire import Refusal

_ROUTING = ("mcp-protocol-version", "mcp-method", "mcp-name")
_ENVELOPE = (PROTOCOL_VERSION_META_KEY, CLIENT_CAPABILITIES_META_KEY, CLIENT_INFO_META_KEY)
_MAX_SCHEMAS = 10_000

# By id; holding the schema keeps its id from being reused.
_schemas_without_headers: dict[int, Any] = {}


def classify(inbound: Inbound, request: JSONRPCRequest) -> tuple[InboundModernRoute, Facts]:
    """The SDK's verdict depends on a few values that most requests share, so it is remembered by them."""
    headers, params = inbound.headers, request.params or {}
    if len(headers) != len(inbound.scope["headers"]) and (
        name := find_duplicated_routing_header(inbound.as_request().headers.items())
    ):
        raise Refusal(400, f"{name} header appears more than once", code=HEADER_MISMATCH)
    name_param = NAME_BEARING_METHODS.get(request.method)
    if name_param is None and (declared := inbound.worker.hosted.kernel.get_method(request.method)):
        name_param = declared.name_param
    meta = params.get("_meta")
    envelope = {key: meta[key] for key in _ENVELOPE if key in meta} if type(meta) is dict else None
    essence = to_json((request.method, name_param, params.get(name_param or ""), envelope))
    judge = _judge if len(essence) < CACHED_BYTES else _judge.__wrapped__
    return judge(essence, inbound.version, headers.get(b"mcp-method"), headers.get(b"mcp-name"))


@functools.lru_cache(maxsize=1024)
def _judge(essence: bytes, *headers: bytes | None) -> tuple[InboundModernRoute, Facts]:
    method, name_param, name, envelope = from_json(essence)
    present = {key: value.decode("latin-1") for key, value in zip(_ROUTING, headers, strict=True) if value is not None}
    route = classify_inbound_request(
        {"method": method, "params": {name_param: name, "_meta": envelope}},
        headers=present,
        name_param=name_param,
    )
    if isinstance(route, InboundLadderRejection):
        raise Refusal.of(route)
    parsed = Connection.from_envelope(route.protocol_version, route.client_info, route.client_capabilities)
    return route, Facts(parsed.protocol_version, parsed.client_params, parsed.client_capabilities)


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
