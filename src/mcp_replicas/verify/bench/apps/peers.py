"""The server on redis-py, served by the stock SDK or by FastMCP."""

from collections.abc import Callable
from typing import Any

import redis.asyncio
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from starlette.types import ASGIApp
from uvicorn_worker import UvicornWorker

from mcp_replicas.server.serve import calm_garbage_collector

from ..setups import TOKEN, Setup
from .server import build, counter_tool

PLENTY = 10_000


class TunedWorker(UvicornWorker):  # type: ignore[misc]
    CONFIG_KWARGS = {  # noqa: RUF012
        "loop": "uvloop",
        "http": "httptools",
        "access_log": False,
        "proxy_headers": False,
        "server_header": False,
    }


class RedisState:
    def __init__(self, url: str) -> None:
        # No call waits for a connection, and none pays for a timer.
        self._redis = redis.asyncio.Redis.from_url(url, max_connections=PLENTY, socket_timeout=None)
        self._blocking = redis.Redis.from_url(url, max_connections=PLENTY, socket_timeout=None)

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
    _known = {TOKEN: AccessToken(token=TOKEN, client_id="bench", scopes=[])}  # noqa: RUF012

    async def verify_token(self, token: str) -> AccessToken | None:
        return self._known.get(token)


def sdk() -> ASGIApp:
    setup = Setup.of_this_replica()
    options: dict[str, Any] = {"log_level": "WARNING"} if setup.is_tuned else {}
    if setup.has_auth:
        auth = AuthSettings.model_validate({"issuer_url": "http://127.0.0.1", "resource_server_url": None})
        options |= {"auth": auth, "token_verifier": OneToken()}
    server = build(RedisState(setup.redis_url), setup.tools, **options)
    allow_listeners(server)
    if setup.has_our_gc:
        calm_garbage_collector()
    return server.streamable_http_app(
        json_response=setup.is_tuned and not setup.needs_sse,
        stateless_http=setup.profile == "stateless",
        max_sessions=None,
    )


def allow_listeners(server: Any) -> None:
    """`MCPServer` has no option for the cap of 1,024."""
    server._lowlevel_server.get_request_handler("subscriptions/listen").handler._max_subscriptions = PLENTY


def fastmcp() -> ASGIApp:
    from fastmcp import FastMCP

    setup, server = Setup.of_this_replica(), FastMCP("bench")
    server.tool(counter_tool(RedisState(setup.redis_url)))
    return server.http_app(json_response=True, stateless_http=setup.profile == "stateless")
