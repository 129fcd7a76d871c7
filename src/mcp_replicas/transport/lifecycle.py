"""The requests that begin a session or change its record."""

import contextlib
import secrets
from collections.abc import Mapping
from typing import Any

from mcp.server import NotificationOptions
from mcp.server.runner import ServerRunner
from mcp.shared.exceptions import MCPError
from mcp_types import (
    INVALID_PARAMS,
    EmptyResult,
    RequestParams,
    SetLevelRequestParams,
    SubscribeRequestParams,
    UnsubscribeRequestParams,
)
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from ..hosts import connection, sdk
from ..outcomes import Unavailable
from ..sessions.session import MAX_SUBSCRIPTIONS, MAX_URI_LENGTH, Session, Sessions, SubscriptionRefusal
from . import wire
from .channel import Channel
from .inbound import Inbound
from .traffic import try_later

MAX_HANDSHAKE_BYTES = 64 * 2**10
_NO_ROOM = "there is no room in this caller's share of sessions (MCP_REPLICAS_MAX_SESSIONS)"

_RECORDED: dict[str, type[RequestParams]] = {
    "logging/setLevel": SetLevelRequestParams,
    "resources/subscribe": SubscribeRequestParams,
    "resources/unsubscribe": UnsubscribeRequestParams,
}
METHODS = frozenset({"initialize", *_RECORDED})


def install_handlers(hosted: sdk.Hosted) -> None:
    """So that the kernel validates and advertises these. What they ask for is done by `run`."""

    async def accept(*_: Any) -> EmptyResult:
        return EmptyResult()

    for method, params_type in _RECORDED.items():
        if hosted.kernel.get_request_handler(method) is None and (hosted.bus or method == "logging/setLevel"):
            hosted.kernel.add_request_handler(method, params_type, accept)


def new_session_id() -> str:
    return secrets.token_hex(16)


async def begin(inbound: Inbound, sessions: Sessions, id: str, params: Mapping[str, Any]) -> Session:
    """Before the kernel runs `initialize`, since its middleware may already keep state in the session."""
    if inbound.header(b"mcp-session-id"):
        await inbound.find_session()
    requested = params.get("protocolVersion")
    version = requested if requested in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
    handshake = wire.encode((version, params))
    if len(handshake) > MAX_HANDSHAKE_BYTES:
        raise wire.Refusal(400, f"The params of initialize are larger than {MAX_HANDSHAKE_BYTES // 2**10} KiB")
    connection.of_handshake(handshake)  # refuses bad params before anything is stored
    session = await sessions.create(id, inbound.principal, inbound.call.caller, handshake)
    if session is None:
        raise try_later(inbound.call, 503, _NO_ROOM)
    inbound.call.session = session.state
    return session


async def run(
    sessions: Sessions, runner: ServerRunner[Any], channel: Channel, method: str, params: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The server's handler and middleware decide; the session's record follows."""
    assert channel.session is not None
    id = channel.session.id
    if method != "initialize":
        result = await sdk.on_request(runner, channel, method, params)
        await _record(sessions, id, method, params or {})
        return result
    runner.init_options = runner.server.create_initialization_options(NotificationOptions(True, True, True))
    try:
        result = await sdk.on_request(runner, channel, method, params)
    except Exception:
        with contextlib.suppress(Unavailable):  # it will expire
            await sessions.delete(id)
        raise
    if kept := channel.session.connection:  # the kernel parsed a copy of its own, which is most of an idle session
        kept.learn(channel.session.facts)
    return result


async def _record(sessions: Sessions, id: str, method: str, params: Mapping[str, Any]) -> None:
    request = _RECORDED[method].model_validate(params)
    if isinstance(request, SetLevelRequestParams):
        await sessions.set_log_level(id, request.level)
        return
    if len(params["uri"]) > MAX_URI_LENGTH:
        raise MCPError(INVALID_PARAMS, f"A subscribed URI may have at most {MAX_URI_LENGTH} characters")
    refusal = await sessions.set_subscribed(id, params["uri"], method == "resources/subscribe")
    if refusal is SubscriptionRefusal.NO_ROOM:
        raise Unavailable(_NO_ROOM)
    if refusal is SubscriptionRefusal.TOO_MANY:
        raise MCPError(INVALID_PARAMS, f"A session may have at most {MAX_SUBSCRIPTIONS} subscriptions")
