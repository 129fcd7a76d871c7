"""JSON-RPC over HTTP: reading a message, and framing an answer."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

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
from starlette.types import Receive, Send

from .. import metrics
from ..hosts import sdk

MAX_BODY_BYTES = 4 * 2**20

Headers = Sequence[tuple[bytes, bytes]]

encode = msgspec.json.Encoder(enc_hook=to_jsonable_python).encode  # several times pydantic's speed on long text
_validate_request = JSONRPCRequest.__pydantic_validator__.validate_python


class Refusal(MCPError):
    """A request that was not run, with its HTTP status."""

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

    def count(self) -> int:
        """Returns the status."""
        metrics.refusals.labels(self.status).inc()
        return self.status

    async def send(self, send: Send) -> None:
        await respond(send, self.count(), response(self.request_id, error_member(self.error)), self.headers)


class Accepts(NamedTuple):
    json: bool
    sse: bool


@functools.lru_cache(maxsize=64)
def accepts(header: bytes | None) -> Accepts:
    quality = {}
    for item in (header or b"*/*").lower().replace(b" ", b"").split(b","):
        media_type, *parameters = item.split(b";")
        quality[media_type] = not any(p.startswith(b"q=") and not p[2:].strip(b"0.") for p in parameters)

    def allows(*most_specific_first: bytes) -> bool:
        return next((quality[name] for name in (*most_specific_first, b"*/*") if name in quality), False)

    return Accepts(allows(b"application/json", b"application/*"), allows(b"text/event-stream", b"text/*"))


async def read_body(receive: Receive) -> bytes:
    chunks, size = [], 0
    while True:
        message = await receive()
        if message["type"] != "http.request":
            raise Refusal(400, "The request ended before its body")
        chunks.append(chunk := message.get("body", b""))
        if (size := size + len(chunk)) > MAX_BODY_BYTES:
            raise Refusal(413, f"The request body is larger than {MAX_BODY_BYTES // 2**20} MiB")
        if not message.get("more_body"):
            return b"".join(chunks)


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
    """A response without its id, so that it can be stored and then answer another request."""
    return b'"result":' + encode(result)


def error_member(error: ErrorData) -> bytes:
    return b'"error":' + to_json(error, exclude_none=True, inf_nan_mode="null")


def response(request_id: RequestId | None, member: bytes) -> bytes:
    return b'{"jsonrpc":"2.0","id":%b,%b}' % (encode(request_id), member)


def outgoing(method: str, params: Any, **more: RequestId) -> bytes:
    """A notification, or with `id`, a request."""
    return encode({"jsonrpc": "2.0", **more, "method": method} | ({} if params is None else {"params": dict(params)}))


async def respond(
    send: Send, status: int, body: bytes = b"", headers: Headers = (), media_type: bytes = b"application/json"
) -> None:
    head = [(b"content-length", b"%d" % len(body)), *headers]
    if body:
        head.append((b"content-type", media_type))
    await send({"type": "http.response.start", "status": status, "headers": head})
    await send({"type": "http.response.body", "body": body})
