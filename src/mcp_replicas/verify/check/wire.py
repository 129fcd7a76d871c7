"""HTTP to the deployment: a new connection for each request, no cookies, no redirects, and limits on everything."""

import asyncio
import json
import ssl
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import aclosing, asynccontextmanager, suppress

import httpx2

from .reply import Json, Reply, read_reply
from .target import Target

# Requests that stand for this many clients are sent in turn, one step of each at a time. Under round-robin a step
# then reaches every replica, and because the number is prime, no client's next step lands where its last one did.
CLIENTS = 13

SESSION_HEADER = "mcp-session-id"
ACCEPT_BOTH = "application/json, text/event-stream"
REQUEST_SECONDS = 10
TOTAL_SECONDS = 120
CLEANUP_SECONDS = 10
RESPONSE_MIB = 4
TOTAL_MIB = 64


class NoAnswer(Exception):
    """A request got no whole answer; the message says why."""


class Wire:
    def __init__(self, target: Target) -> None:
        self.target = target
        self.url = target.url
        self.replicas: set[str] = set()
        self._sessions: list[str] = []
        self._deadline = time.monotonic() + TOTAL_SECONDS
        self._bytes_left = TOTAL_MIB << 20
        # A balancer that picks a replica for each connection would show only one to a client that kept its own.
        self._http = httpx2.AsyncClient(
            verify=target.tls, timeout=None, limits=httpx2.Limits(max_keepalive_connections=0)
        )

    @property
    def seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def build(
        self, method: str, headers: Mapping[str, str], body: Json | None = None, url: httpx2.URL | None = None
    ) -> httpx2.Request:
        """Built apart from the client, which would add the cookies that many MCP clients discard."""
        # Real clients accept gzip, and compression is one way in which a proxy holds a stream back.
        merged = httpx2.Headers({"user-agent": "mcp-replicas-check", "accept-encoding": "gzip"}, encoding="utf-8")
        merged.update(self.target.headers)
        merged.update(httpx2.Headers({"accept": ACCEPT_BOTH, **headers}, encoding="utf-8"))
        if body is None:
            return httpx2.Request(method, url or self.url, headers=merged)
        merged["content-type"] = "application/json"
        return httpx2.Request(method, url or self.url, headers=merged, content=json.dumps(body))

    async def send(self, request: httpx2.Request, seconds: float = REQUEST_SECONDS) -> Reply:
        try:
            async with self.stream(request, seconds) as (response, chunks):
                return await read_reply(response, chunks)
        except NoAnswer as error:
            return Reply(failure=str(error))

    @asynccontextmanager
    async def stream(
        self, request: httpx2.Request, seconds: float
    ) -> AsyncIterator[tuple[httpx2.Response, AsyncIterator[bytes]]]:
        """Yield the response and its body as it arrives, or raise NoAnswer."""
        out_of_time = f"the check used up its {TOTAL_SECONDS} s"
        if self.seconds_left <= 0:
            raise NoAnswer(out_of_time)
        try:
            async with (
                asyncio.timeout(min(seconds, self.seconds_left)),
                aclosing(await self._http.send(request, stream=True)) as response,
                aclosing(self._limited(response)) as chunks,
            ):
                self._remember(request, response)
                yield response, chunks
        except TimeoutError:
            raise NoAnswer(f"no answer within {seconds:g} s" if self.seconds_left > 0 else out_of_time) from None
        except (httpx2.HTTPError, httpx2.InvalidURL, OSError) as error:
            raise NoAnswer(_explain(error)) from None

    async def aclose(self) -> None:
        """End the sessions that were opened. This has its own time, so it happens after a slow check too."""
        async with aclosing(self._http):
            with suppress(TimeoutError):
                async with asyncio.timeout(CLEANUP_SECONDS):
                    for session_id in self._sessions:
                        await self._end_session(session_id)

    async def _end_session(self, session_id: str) -> None:
        # Where sessions are lost, only one replica knows this one, so keep asking until it is reached.
        with suppress(httpx2.HTTPError, httpx2.InvalidURL, OSError):
            for _ in range(CLIENTS):
                response = await self._http.send(self.build("DELETE", {SESSION_HEADER: session_id}), stream=True)
                await response.aclose()
                if response.status_code not in (400, 404):
                    return

    def _remember(self, request: httpx2.Request, response: httpx2.Response) -> None:
        if replica := response.headers.get("x-replica"):
            self.replicas.add(replica)
        if SESSION_HEADER in response.headers and SESSION_HEADER not in request.headers:
            self._sessions.append(response.headers[SESSION_HEADER])

    async def _limited(self, response: httpx2.Response) -> AsyncGenerator[bytes]:
        size = 0
        async with aclosing(response.aiter_bytes()) as chunks:
            async for chunk in chunks:
                size += len(chunk)
                self._bytes_left -= len(chunk)
                if size > RESPONSE_MIB << 20:
                    raise NoAnswer(f"the response was cut off at {RESPONSE_MIB} MiB")
                if self._bytes_left < 0:
                    raise NoAnswer(f"the responses were cut off at {TOTAL_MIB} MiB in all")
                yield chunk


def _explain(error: BaseException) -> str:
    """The library wraps the error that names the cause."""
    cause = error
    while not isinstance(cause, ssl.SSLError) and (deeper := cause.__cause__ or cause.__context__):
        cause = deeper
    if isinstance(cause, ssl.SSLCertVerificationError):
        return f"its TLS certificate is not trusted (for a private CA, pass --ca-file): {cause.verify_message}"
    if not isinstance(error, httpx2.ConnectError):
        return f"the exchange broke off: {str(error) or type(error).__name__}"
    if isinstance(cause, ssl.SSLError):
        return f"the TLS handshake failed: {cause.reason or cause}"
    return f"it is unreachable: {'connection refused' if isinstance(cause, ConnectionRefusedError) else cause}"
