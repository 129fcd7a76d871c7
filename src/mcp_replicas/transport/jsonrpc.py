"""Reading and writing JSON-RPC messages, and the error that refuses one."""

from collections.abc import Sequence
from typing import Any

import msgspec
from mcp.shared.exceptions import MCPError
from mcp.shared.inbound import ERROR_CODE_HTTP_STATUS, InboundLadderRejection
from mcp_types import (
    INVALID_REQUEST,
    PARSE_ERROR,
    ErrorData,
    JSONRPCMessage,
    JSONRPCNotification,
    JSONRPCRequest,
    RequestId,
    jsonrpc_message_adapter,
)
from pydantic import ValidationError
from pydantic_core import from_json, to_json, to_jsonable_python

from ..hosts import sdk

Headers = Sequence[tuple[bytes, bytes]]

encode = msgspec.json.Encoder(enc_hook=to_jsonable_python).encode  # several times pydantic's speed on long text
_validate_request = JSONRPCRequest.__pydantic_validator__.validate_python


class Refusal(MCPError):
    """A refusal is the JSON-RPC error for a request that was not run, with the HTTP status and headers to send."""

    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: int = INVALID_REQUEST,
        data: Any = None,
        headers: Headers = (),
        request_id: RequestId | None = None,
    ) -> None:
        super().__init__(code, message, data)
        self.status = status
        self.headers = headers
        self.request_id = request_id

    @classmethod
    def of(cls, rejection: InboundLadderRejection) -> "Refusal":
        status = ERROR_CODE_HTTP_STATUS[rejection.code]
        return cls(status, rejection.message, code=rejection.code, data=rejection.data)


def parse(body: bytes, modern: bool) -> JSONRPCMessage:
    try:
        decoded = from_json(body)
    except ValueError as error:
        raise Refusal(400, f"Parse error: {error}", code=PARSE_ERROR, request_id=sdk.recover_request_id(body)) from None
    try:
        request: JSONRPCRequest = _validate_request(decoded)
    except ValidationError:
        return _other_than_request(decoded, body, modern)
    return request


def _other_than_request(decoded: Any, body: bytes, modern: bool) -> JSONRPCMessage:
    try:
        if not modern:
            message = jsonrpc_message_adapter.validate_python(decoded, by_name=False)
            sdk.check_request_id(message, body)
            return message
        if isinstance(decoded, dict) and "id" not in decoded:
            return JSONRPCNotification.model_validate(decoded)
    except ValidationError:
        pass
    expected = "request or notification object" if modern else "message"
    raise Refusal(400, f"Body must be a single JSON-RPC {expected}", request_id=sdk.recover_request_id(body))


def result_member(result: Any) -> bytes:
    """A *member* is a response without its id, so that it can be stored and then answer another request."""
    return b'"result":' + encode(result)


def error_member(error: ErrorData) -> bytes:
    return b'"error":' + to_json(error, exclude_none=True, inf_nan_mode="null")


def response(request_id: RequestId | None, member: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,%b}' % (encode(request_id), member)


def outgoing(method: str, params: Any, **more: RequestId) -> bytes:
    """A notification, or with `id`, a request."""
    return encode({"jsonrpc": "2.0", **more, "method": method} | ({} if params is None else {"params": dict(params)}))
