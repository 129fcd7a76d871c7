"""The ASGI app of one replica: the user's server, with our transport in the place of its MCP endpoint."""

import contextlib
import functools
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from urllib.parse import quote

from mcp_types import SubscriptionsListenRequestParams
from prometheus_client import CONTENT_TYPE_LATEST
from starlette.routing import Router
from starlette.types import Message, Receive, Scope, Send
from starlette.websockets import WebSocketClose

from .. import metrics
from ..execution.attempt import Call, current_call
from ..hosts import dropped_middleware, sdk
from ..redis.address import Address
from ..sessions.memory import MemorySessions
from ..settings import Settings
from ..transport import lifecycle, wire
from ..transport.endpoint import Endpoint
from ..transport.inbound import SCOPE_KEY
from ..transport.listen import handle_listen
from ..transport.stamp import Stamps
from . import auth, host_policy, safety, shutdown
from .request_state import KeyRing, SharedCodec
from .worker import Worker

_MCP_PATHS = (sdk.PATH, sdk.PATH + "/")


def create_app(server: object) -> "App":
    """An ASGI app that serves an `MCPServer`, a low-level `Server` or a FastMCP server at /mcp.

    Settings come from the `MCP_REPLICAS_*` variables. Make one app for each server object.
    """
    hosted = sdk.host(server)
    dropped_middleware.refuse(server, hosted.app, is_under_create_app=True)
    return App(hosted, Settings.read(os.environ))


class App:
    def __init__(self, hosted: sdk.Hosted, settings: Settings) -> None:
        safety.check(settings, server_has_auth=hosted.has_auth)
        self.on_drained: Callable[[float], None] = lambda seconds_left: None
        self._hosted = hosted
        self._exposure = safety.Exposure(settings, server_has_auth=hosted.has_auth)
        self._settings = settings
        self._door = host_policy.Door(settings)
        self._stamps = Stamps(settings)
        self._ring = KeyRing(settings)
        self._identity = (b"x-replica", settings.replica.encode())
        self._lifespan_runner = Router(lifespan=self.lifespan)
        self._endpoint = Endpoint()
        self._mcp = hosted.around(self._endpoint)
        if settings.has_auth:
            self._mcp = auth.protect(self._mcp, settings)
            hosted.app.routes.extend(auth.metadata_routes(settings, sdk.PATH))
        if settings.redis_url:
            Address(settings.redis_url.get_secret_value())  # a bad URL fails now, not in each worker
        if settings.profile != "naive":
            hosted.share_request_state(functools.partial(SharedCodec, self._ring))
        if settings.profile in ("sticky", "shared"):
            lifecycle.install_handlers(hosted)
        if hosted.bus and hosted.has_default_listen_handler:
            handler = functools.partial(handle_listen, hosted.bus)
            hosted.kernel.add_request_handler("subscriptions/listen", SubscriptionsListenRequestParams, handler)
        hosted.trace_only_if_configured()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._lifespan_runner(scope, receive, send)
            return
        if scope["type"] == "websocket":  # the bundled nginx passes none on
            await (WebSocketClose() if self._exposure.problem_with(scope) else self._hosted.app)(scope, receive, send)
            return
        cors: wire.Headers = ()

        def send_as_replica(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start":
                message["headers"] = [*message.get("headers", ()), self._identity, *cors]
            return send(message)

        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_mcp = path in _MCP_PATHS and not self._is_metrics_port(scope)
        headers = dict(reversed(scope["headers"]))  # of repeats the first counts, as for Starlette
        try:
            call = self._stamps.read(scope, headers)
            if is_mcp:
                self._refuse_if_exposed(scope, call)
                cors = self._door.admit(scope, headers)
            if not is_mcp:
                await self._serve_other(path, call, scope, receive, send_as_replica)
            elif cors and scope["method"] == "OPTIONS":
                await wire.respond(send_as_replica, 200, headers=host_policy.preflight(headers))
            else:
                scope["app"], scope[SCOPE_KEY] = self._hosted.app, (headers, call)
                if path != sdk.PATH:  # or middleware that guards `/mcp` by its path would let `/mcp/` by
                    scope["path"] = scope["path"].removesuffix("/")
                    scope["raw_path"] = quote(scope["path"]).encode()
                await self._mcp(scope, receive, send_as_replica)
        except wire.Refusal as refusal:
            await refusal.send(send_as_replica)

    async def _serve_other(self, path: str, call: Call, scope: Scope, receive: Receive, send: Send) -> None:
        if path in ("/healthz", "/readyz"):
            worker = self._endpoint.worker
            obstacle = None if path == "/healthz" else await worker.obstacle() if worker else "not started"
            if obstacle and call.may_be_retried:  # through nginx, so not the place for Redis's address
                obstacle = obstacle.partition(":")[0]
            await wire.respond(send, 503 if obstacle else 200, wire.encode({"status": obstacle or "ok"}))
        elif self._is_metrics_port(scope) and path != "/metrics":
            await wire.respond(send, 404)
        elif self._is_metrics_port(scope):
            await wire.respond(send, 200, metrics.exposition(), media_type=CONTENT_TYPE_LATEST.encode())
        elif call.may_be_handed_back and self._endpoint.worker and self._endpoint.worker.traffic.is_draining:
            # What is left of the grace may be too short. A 503 would not do, since a route may answer that itself.
            await wire.respond(send, 503, headers=[(b"x-accel-redirect", b"@route")])
        else:
            self._refuse_if_exposed(scope, call)
            call.may_outlive_record = True
            token = current_call.set(call)
            try:
                await self._hosted.app(scope, receive, send)
            finally:
                current_call.reset(token)

    def _refuse_if_exposed(self, scope: Scope, call: Call) -> None:
        # A stamped request came through nginx, whose address `safety.check` has judged.
        if not call.may_be_retried and (problem := self._exposure.problem_with(scope)):
            raise wire.Refusal(403, problem)

    def _is_metrics_port(self, scope: Scope) -> bool:
        return self._settings.metrics_port is not None and scope["server"][1] == self._settings.metrics_port

    @contextlib.asynccontextmanager
    async def lifespan(self, _: object = None) -> AsyncIterator[None]:
        """Runs by itself under an ASGI server. An app that mounts this one must enter it."""
        worker, app = Worker(self._hosted, self._settings, self._ring), self._hosted.app
        with safety.no_sibling_workers(self._settings), shutdown.drain_before_exit(worker, self.on_drained):
            async with worker.running(), app.router.lifespan_context(app):
                worker.lifespan_state = self._hosted.lifespan_state
                self._endpoint.worker = worker
                try:
                    yield
                finally:
                    self._endpoint.worker = None
                    if isinstance(worker.sessions, MemorySessions):
                        await worker.sessions.close()
