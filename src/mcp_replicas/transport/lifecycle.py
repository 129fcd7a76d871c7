"""The requests that begin a session or change it."""

import contextlib
from collections.abc import Mapping
from typing import Any

import mcp_types as types
from mcp.server import NotificationOptions
from mcp.server.runner import ServerRunner
from mcp.shared.exceptions import MCPError
from mcp_types.version import HANDSHAKE_PROTOCOL_VERSIONS, LATEST_HANDSHAKE_VERSION

from ..hosts import sdk
from ..hosts.connection import client_of_handshake
from ..hosts.server import HostedServer
from ..outcomes import Unavailable
from ..sessions.session import MAX_SUBSCRIPTIONS, MAX_URI_LENGTH, Session, Sessions, SubscriptionRefusal
from . import jsonrpc
from .admission import try_later
from .channel import Channel
from .request import HttpRequest
from .session_manager import SessionManager

MAX_HANDSHAKE_BYTES = 64 * 2**10
_NO_ROOM = "there is no room in this caller's share of sessions (MCP_REPLICAS_MAX_SESSIONS)"

_KEPT_IN_SESSION: dict[str, type[types.RequestParams]] = {
    "logging/setLevel": types.SetLevelRequestParams,
    "resources/subscribe": types.SubscribeRequestParams,
    "resources/unsubscribe": types.UnsubscribeRequestParams,
}
METHODS = frozenset({"initialize", *_KEPT_IN_SESSION})


def install_handlers(server: HostedServer) -> None:
    """Adds empty handlers, so that the kernel validates and advertises these methods. `run` does what they ask for."""

    async def accept(*_: Any) -> types.EmptyResult:
        return types.EmptyResult()

    for method, params_type in _KEPT_IN_SESSION.items():
        if server.kernel.get_request_handler(method) is None and (server.bus or method == "logging/setLevel"):
            server.kernel.add_request_handler(method, params_type, accept)


async def begin(sessions: SessionManager, request: HttpRequest, id: str, params: Mapping[str, Any]) -> Session:
    """Creates the session before the kernel runs `initialize`, since middleware may already keep state in it."""
    if request.header(b"mcp-session-id"):
        await sessions.find(request)
    requested = params.get("protocolVersion")
    version = requested if requested in HANDSHAKE_PROTOCOL_VERSIONS else LATEST_HANDSHAKE_VERSION
    handshake = jsonrpc.encode((version, params))
    if len(handshake) > MAX_HANDSHAKE_BYTES:
        raise jsonrpc.Refusal(400, f"The params of initialize are larger than {MAX_HANDSHAKE_BYTES // 2**10} KiB")
    client_of_handshake(handshake)  # refuses bad params before anything is stored
    session = await sessions.store.create(id, request.principal, request.attempt.caller, handshake)
    if session is None:
        raise try_later(request.attempt, 503, _NO_ROOM)
    request.attempt.session_state = session.state
    return session


async def run(
    store: Sessions, runner: ServerRunner[Any], channel: Channel, method: str, params: Mapping[str, Any] | None
) -> dict[str, Any]:
    """The server's handler and middleware decide, and the session changes only if they accept."""
    assert channel.session is not None
    id = channel.session.id
    if method != "initialize":
        result = await sdk.on_request(runner, channel, method, params)
        await _update_session(store, id, method, params or {})
        return result
    runner.init_options = runner.server.create_initialization_options(NotificationOptions(True, True, True))
    try:
        result = await sdk.on_request(runner, channel, method, params)
    except Exception:
        with contextlib.suppress(Unavailable):  # it will expire
            await store.delete(id)
        raise
    if channel.session.connection:
        # The kernel has parsed the handshake again. The cached copy is shared, and saves most of a session's memory.
        channel.session.connection.set_client(channel.session.client)
    return result


async def _update_session(store: Sessions, id: str, method: str, params: Mapping[str, Any]) -> None:
    request = _KEPT_IN_SESSION[method].model_validate(params)
    if isinstance(request, types.SetLevelRequestParams):
        await store.set_log_level(id, request.level)
        return
    if len(params["uri"]) > MAX_URI_LENGTH:
        raise MCPError(types.INVALID_PARAMS, f"A subscribed URI may have at most {MAX_URI_LENGTH} characters")
    refusal = await store.set_subscribed(id, params["uri"], method == "resources/subscribe")
    if refusal is SubscriptionRefusal.NO_ROOM:
        raise Unavailable(_NO_ROOM)
    if refusal is SubscriptionRefusal.TOO_MANY:
        raise MCPError(types.INVALID_PARAMS, f"A session may have at most {MAX_SUBSCRIPTIONS} subscriptions")
