"""With the `sdk_*` modules, all that touches private parts of the SDK and of FastMCP. test_sdk.py guards each."""

import sys
from collections.abc import Awaitable, Callable
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from mcp.server import MCPServer, Server, request_state
from mcp.server._malformed import check_request_id as check_request_id
from mcp.server._malformed import recover_request_id as recover_request_id
from mcp.server._otel import OpenTelemetryMiddleware
from mcp.server._streamable_http_modern import _is_handler_error, _mcp_param_rejection
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken, principal_components
from mcp.server.context import CallNext, HandlerResult, ServerRequestContext
from mcp.server.request_state import (
    AESGCMRequestStateCodec,
    RequestStateBoundary,
    RequestStateCodec,
    RequestStateSecurity,
)
from mcp.server.runner import ServerRunner
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler, SubscriptionBus, _honored_subset
from mcp.shared._otel import send_span as send_span
from mcp.shared.subscriptions import ServerEvent
from opentelemetry import trace
from starlette.applications import Starlette
from starlette.routing import Route
from starlette.types import ASGIApp

from ..errors import SetupError
from ..execution.attempt import is_replayable
from . import errors

PATH = "/mcp"

# The public `on_request` is this method, cached on the runner: a cycle that leaves each call to the collector.
on_request = ServerRunner._on_request
honored_subset = _honored_subset
is_handler_error = _is_handler_error
param_header_rejection = _mcp_param_rejection

# For each `requestState` policy built since this module was imported: whether the user gave its key.
_has_users_key: WeakKeyDictionary[RequestStateSecurity, bool] = WeakKeyDictionary()


def _note_chosen_policies() -> None:
    """Once built, the SDK's per-process `requestState` key looks like a user's own: so watch it being built."""
    initialize, ephemeral = RequestStateSecurity.__init__, RequestStateSecurity.ephemeral

    def chosen(self: RequestStateSecurity, **options: Any) -> None:
        initialize(self, **options)
        _has_users_key[self] = True

    def not_chosen(**options: Any) -> RequestStateSecurity:
        policy = ephemeral(**options)
        _has_users_key[policy] = False
        return policy

    RequestStateSecurity.__init__ = chosen  # type: ignore[method-assign]
    RequestStateSecurity.ephemeral = staticmethod(not_chosen)  # type: ignore[method-assign]


_note_chosen_policies()


def _has_per_process_key(policy: RequestStateSecurity) -> bool:
    if not isinstance(policy.codec, AESGCMRequestStateCodec) or len(policy.codec._ring) > 1:
        return False
    if policy in _has_users_key:
        return not _has_users_key[policy]
    # It was built unseen. A wrong guess would replace the user's key, or leave each process a key of its own.
    if user := _module_that_builds_policies():
        raise SetupError(
            f"The server was built before mcp_replicas was loaded, so the RequestStateSecurity of module {user!r} "
            "cannot be told from the default. Put `from mcp_replicas import create_app` before the server's import."
        )
    return True


def _module_that_builds_policies() -> str | None:
    """A module of the user's that names the class, among its globals or inside one of its functions."""
    for name, module in list(sys.modules.items()):
        if type(module) is ModuleType and name.partition(".")[0] not in ("mcp", "fastmcp", "mcp_replicas"):
            for value in list(vars(module).values()):
                if value is RequestStateSecurity or value is request_state:
                    return name
                if type(value) is FunctionType and "RequestStateSecurity" in value.__code__.co_names:
                    return name
    return None


class Hosted:
    """A user's low-level `Server`: its kernel, and its own ASGI app with auth and custom routes."""

    has_default_listen_handler = False

    def __init__(self, kernel: Server[Any], app: Starlette) -> None:
        self.kernel = kernel
        self.app = app
        kernel.middleware.insert(0, errors.unwrap_from_request)
        routes = app.routes if isinstance(app, Starlette) else []
        route = next((route for route in routes if isinstance(route, Route) and route.path == PATH), None)
        if route is None:
            raise SetupError(
                f"The server's own method built an app that has no route {PATH}. An override must pass on its "
                "arguments and return the app that super() made: use add_middleware() on that."
            )
        app.routes.remove(route)  # no odd spelling of the path may reach the stock endpoint
        endpoint: Any = route.endpoint
        self._guard = None if hasattr(endpoint, "session_manager") else endpoint
        self._stock_endpoint = endpoint.app if self._guard else endpoint
        entry = kernel.get_request_handler("subscriptions/listen")
        self._listen = entry.handler if entry and isinstance(entry.handler, ListenHandler) else None

    @property
    def has_auth(self) -> bool:
        return self._guard is not None

    @property
    def lifespan_state(self) -> Any:
        """Available while `app`'s lifespan runs."""
        return self._stock_endpoint.session_manager._lifespan_state

    @property
    def bus(self) -> SubscriptionBus | None:
        return self._listen._bus if self._listen else None

    @property
    def has_own_bus(self) -> bool:
        return self.bus is not None and type(self.bus) is not InMemorySubscriptionBus

    def around(self, endpoint: ASGIApp) -> ASGIApp:
        """`endpoint` in the place of the stock one: inside the server's auth and ASGI middleware."""
        if self._guard:
            self._guard.app, endpoint = endpoint, self._guard
        for middleware, args, kwargs in reversed(self.app.user_middleware):
            endpoint = middleware(endpoint, *args, **kwargs)
        return endpoint

    def may_rerun(self, tool: str) -> bool:
        """Whether it is replayable or read-only."""
        entry = self.kernel.get_request_handler("tools/call")
        return entry is not None and is_replayable(entry.handler)

    def trace_only_if_configured(self) -> None:
        """Even with no tracer, the SDK's tracing middleware is a large part of a call's cost."""
        middleware = self.kernel.middleware
        middleware[:] = [_lazy(item) if type(item) is OpenTelemetryMiddleware else item for item in middleware]

    def principal(self) -> str | None:
        """Who is calling. Sessions and quotas belong to it."""
        token = self._access_token()
        return repr((*principal_components(token), (token.claims or {}).get("sub"))) if token else None

    def principal_is_one_user(self) -> bool:
        """Without a subject, nothing that outlasts a token tells the users of an OAuth client apart."""
        token = self._access_token()
        return token is not None and bool(token.subject or (token.claims or {}).get("sub"))

    def key_scope(self) -> str | None:
        """Whose an `Idempotency-Key` is, where that is not the principal's. It outlasts the refresh of a token."""
        return None

    def _access_token(self) -> AccessToken | None:
        return get_access_token()

    def divert_bus(self, publish: Callable[[ServerEvent], Awaitable[None]]) -> Callable[[ServerEvent], None]:
        """Sends what is published on the per-process bus to `publish`. Returns what reaches the bus's listeners."""
        bus: Any = self.bus
        bus.publish = publish

        def deliver(event: ServerEvent) -> None:
            for listener in tuple(bus._listeners.values()):
                listener(event)

        return deliver

    def share_request_state(self, replace: Callable[[RequestStateCodec], RequestStateCodec]) -> None:
        policies = {item._security for item in self.kernel.middleware if isinstance(item, RequestStateBoundary)}
        for policy in policies:
            if _has_per_process_key(policy):
                policy.codec = replace(policy.codec)


class _HostedMCPServer(Hosted):
    has_default_listen_handler = True

    def __init__(self, server: MCPServer[Any]) -> None:
        super().__init__(server._lowlevel_server, server.streamable_http_app(streamable_http_path=PATH))
        self._find_tool = server._tool_manager.get_tool
        errors.unwrap_from_tool_calls(server)

    def may_rerun(self, tool: str) -> bool:
        return _is_safe(self._find_tool(tool))


class _HostedFastMCP(Hosted):
    has_default_listen_handler = True

    def __init__(self, server: Any) -> None:
        from fastmcp.server import dependencies
        from fastmcp.server.sessions import current_principal

        from .fastmcp_state import SharedKeyValue

        if server._state_storage is None:
            server._state_storage = SharedKeyValue()
        # Host and Origin are checked once, at our door.
        app = server.http_app(path=PATH, stateless_http=False, host_origin_protection=False)
        super().__init__(server._mcp_server, app)
        self._server = server
        self._principal = current_principal
        self._find_token = dependencies.get_access_token
        errors.unwrap_from_tool_calls(server)

    def may_rerun(self, tool: str) -> bool:
        # Only the server's own, unversioned tools: any other is found through providers that may do I/O.
        return _is_safe(self._server._local_provider._components.get(f"tool:{tool}@"))

    def principal(self) -> str | None:
        return self._principal()

    def key_scope(self) -> str | None:
        # Without a subject, FastMCP's principal is the token itself. That keeps users' sessions and state
        # apart, but a retry after a refresh would run again. So their keys are the OAuth client's, as on the SDK.
        token = self._access_token()
        if token is None or self.principal_is_one_user():
            return None
        return repr(principal_components(token))

    def _access_token(self) -> AccessToken | None:
        return self._find_token()


def _lazy(tracing: OpenTelemetryMiddleware) -> Any:
    def middleware(ctx: ServerRequestContext[Any, Any], call_next: CallNext) -> Awaitable[HandlerResult]:
        return call_next(ctx) if trace._TRACER_PROVIDER is None else tracing(ctx, call_next)

    return middleware


def _is_safe(tool: Any) -> bool:
    if tool is None:
        return False
    return is_replayable(getattr(tool, "fn", None)) or bool(tool.annotations and tool.annotations.read_only_hint)


def host(server: object) -> Hosted:
    if isinstance(server, MCPServer):
        return _HostedMCPServer(server)
    if isinstance(server, Server):
        return Hosted(server, server.streamable_http_app(streamable_http_path=PATH))
    if "fastmcp" in sys.modules and isinstance(server, sys.modules["fastmcp"].FastMCP):
        return _HostedFastMCP(server)
    raise SetupError(f"Expected an MCPServer, a low-level Server or a FastMCP server, not {type(server).__name__}")
