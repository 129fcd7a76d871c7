"""The least that a Python server could do for a counter call: parse it, and pipeline an INCR. It is not MCP."""

import asyncio
import json

import redis.asyncio
from starlette.types import ASGIApp, Receive, Scope, Send

from ..contenders import redis_of_this_replica


class PipelinedCounters:
    """Sends the increments of all waiting calls to Redis in one pipeline."""

    def __init__(self) -> None:
        url, password = redis_of_this_replica()
        self._redis = redis.asyncio.Redis.from_url(url, password=password, socket_timeout=None)
        self._waiting: list[tuple[str, asyncio.Future[int]]] = []
        self._sender: asyncio.Task[None] | None = None

    def add(self, name: str) -> asyncio.Future[int]:
        count = asyncio.Future[int]()
        self._waiting.append((name, count))
        if self._sender is None or self._sender.done():
            self._sender = asyncio.create_task(self._send())
        return count

    async def _send(self) -> None:
        while self._waiting:
            batch, self._waiting = self._waiting, []
            pipeline = self._redis.pipeline(transaction=False)
            for name, _ in batch:
                pipeline.incr(name)
            for (_, count), value in zip(batch, await pipeline.execute(), strict=True):
                count.set_result(value)


def floor() -> ASGIApp:
    counters = PipelinedCounters()

    async def app(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return
        body = b'{"status":"ok"}'  # for /readyz and /healthz
        if scope["method"] == "POST":
            request = json.loads((await receive())["body"])
            count = await counters.add(request["params"]["arguments"]["name"])
            body = b'{"jsonrpc":"2.0","id":%d,"result":{"structuredContent":{"count":%d}}}' % (request["id"], count)
        headers = [(b"content-type", b"application/json"), (b"content-length", b"%d" % len(body))]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        await send({"type": "http.response.body", "body": body})

    return app
