"""A server that sends its callers' text back in every way that it can, from inside auth and common ASGI middleware.

A token is its subject's name. With ":" and a gate after that, it expires once a call has started at that gate.
"""

import asyncio
from pathlib import Path

from lasting import note, start, wait_at
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import Context
from starlette.middleware.base import BaseHTTPMiddleware
from starlette.middleware.cors import CORSMiddleware
from starlette.middleware.gzip import GZipMiddleware
from starlette.responses import Response

from mcp_replicas import replayable


def claims_of(token):
    subject, _, gate = token.partition(":")
    has_expired = gate and "started" in Path(gate, "events").read_text()
    return {
        "token": token,
        "client_id": "app",
        "subject": subject,
        "scopes": [],
        "expires_at": 1 if has_expired else None,
    }


class Verifier:
    async def verify_token(self, token):
        return AccessToken(**claims_of(token))


async def page(request):
    return Response(await request.body(), media_type=request.headers["x-page"])


async def mirror_headers(request, call_next):
    """Copies the request's X- headers to the response. With X-Page it answers itself, and with X-Gate it notes that."""
    if gate := request.headers.get("x-gate"):
        note(Path(gate), "middleware")
    is_own = "x-page" in request.headers and request.url.path == "/mcp"
    response = await (page if is_own else call_next)(request)
    response.headers.update({name: value for name, value in request.headers.items() if name.startswith("x-")})
    return response


def with_middleware(app):
    app.add_middleware(BaseHTTPMiddleware, dispatch=mirror_headers)
    app.add_middleware(CORSMiddleware, allow_origins=["*"], expose_headers=["X-Note"])
    app.add_middleware(GZipMiddleware)
    return app


async def reflect(gate, text, times, request, report_progress, log):
    """Sends `text` as progress and as a log after step 1. After step 2 it returns it, with the request's notes."""
    start(gate)
    await report_progress(0)
    await wait_at(gate, 1)
    await report_progress(1, message=text * times)
    await log(text * times)
    await wait_at(gate, 2)
    if await request.is_disconnected() or not await request.json():
        note(gate, "disconnected")
    return text * times + request.headers.get("x-note", "") + request.query_params.get("note", "")


class Mirror(MCPServer):
    def streamable_http_app(self, **options):
        return with_middleware(super().streamable_http_app(**options))


auth = AuthSettings(issuer_url="https://issuer.invalid", resource_server_url=None)
mcp = Mirror("mirror", token_verifier=Verifier(), auth=auth)
mcp.custom_route("/page", ["POST"])(page)


@mcp.tool(structured_output=False)
@replayable
async def mirror(gate: Path, ctx: Context, text: str = "", times: int = 1) -> str:
    return await reflect(gate, text, times, ctx.request_context.request, ctx.report_progress, ctx.error)


@mcp.tool(structured_output=False)
async def whose(gate: Path, ctx: Context) -> str:
    start(gate)
    await ctx.report_progress(0)
    await wait_at(gate, 1)
    return get_access_token().subject


@mcp.tool(structured_output=False)
async def watch_client(gate: Path, ctx: Context) -> None:
    """Asks all the time whether the client has left, and notes each answer."""
    await ctx.report_progress(0)
    while not await ctx.request_context.request.is_disconnected():
        note(gate, "connected")
        await asyncio.sleep(0.02)
    note(gate, "disconnected")
