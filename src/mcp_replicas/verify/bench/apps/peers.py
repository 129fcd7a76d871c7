"""The server on redis-py, served by the stock SDK or by FastMCP."""

from collections.abc import Callable
from typing import Any

import redis.asyncio
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.subscriptions import InMemorySubscriptionBus, ListenHandler
from mcp.types import SubscriptionsListenRequestParams
from starlette.applications import Starlette
from starlette.responses import JSONResponse
from starlette.types import ASGIApp
from uvicorn_worker import UvicornWorker

from mcp_replicas.server.serve import calm_garbage_collector
from mcp_replicas.settings import PROFILES

from ..contenders import TOKEN, Contender, redis_of_this_replica
from .tools import build, counter_tool

PLENTY = 10_000


class TunedWorker(UvicornWorker):  # type: ignore[misc]
    """uvicorn's gunicorn worker, with its fastest options."""

    CONFIG_KWARGS = {  # noqa: RUF012
        "loop": "uvloop",
        "http": "httptools",
        "access_log": False,
        "proxy_headers": False,
        "server_header": False,
    }


class RedisPyCounts:
    """`Counts` as one would write it without this project."""

    def __init__(self) -> None:
        url, password = redis_of_this_replica()
        # No call waits for a connection, and none pays for a timer.
        self._redis = redis.asyncio.Redis.from_url(url, password=password, max_connections=PLENTY, socket_timeout=None)
        self._blocking = redis.Redis.from_url(url, password=password, max_connections=PLENTY, socket_timeout=None)

    async def add(self, name: str) -> int:
        return await self._redis.incr(name)

    def add_sync(self, name: str) -> int:
        return self._blocking.incr(name)

    async def update(self, key: str, change: Callable[[int], int]) -> int:
        async def attempt(pipeline: Any) -> int:
            value = change(int(await pipeline.get(key) or 0))
            pipeline.multi()
            pipeline.set(key, value)
            return value

        return int(await self._redis.transaction(attempt, key, value_from_callable=True))


class OneToken:
    """A token verifier for the SDK that accepts the benchmark's token."""

    _known = {TOKEN: AccessToken(token=TOKEN, client_id="bench", scopes=[])}  # noqa: RUF012

    async def verify_token(self, token: str) -> AccessToken | None:
        return self._known.get(token)


def sdk() -> ASGIApp:
    contender = Contender.of_this_replica()
    options: dict[str, Any] = {"log_level": "WARNING"} if contender.is_tuned else {}
    if contender.has_auth:
        auth = AuthSettings.model_validate({"issuer_url": "http://127.0.0.1", "resource_server_url": None})
        options |= {"auth": auth, "token_verifier": OneToken()}
    bus = InMemorySubscriptionBus()
    server = build(RedisPyCounts(), contender.tools, subscriptions=bus, **options)
    if contender.has_our_gc:
        calm_garbage_collector()
    app = server.streamable_http_app(
        json_response=contender.is_tuned and not contender.needs_sse,
        stateless_http=PROFILES[contender.profile].sessions is None,
        max_sessions=None,
    )
    # `MCPServer` has no option for its cap of 1,024 listeners, so the handler is replaced by one with a higher cap.
    listen = ListenHandler(bus, max_subscriptions=PLENTY)
    server.session_manager.app.add_request_handler("subscriptions/listen", SubscriptionsListenRequestParams, listen)
    return with_health_routes(app)


def with_health_routes(app: Starlette) -> Starlette:
    """The stack waits on these. They come after /mcp, so a call does not pay for them."""

    async def ok(_: object) -> JSONResponse:
        return JSONResponse({"status": "ok"})

    for path in ("/readyz", "/healthz"):
        app.add_route(path, ok)
    return app


def fastmcp() -> ASGIApp:
    from fastmcp import FastMCP

    contender, server = Contender.of_this_replica(), FastMCP("bench")
    server.tool(counter_tool(RedisPyCounts()))
    is_stateless = PROFILES[contender.profile].sessions is None
    return with_health_routes(server.http_app(json_response=True, stateless_http=is_stateless))
