"""Tools whose writes leave the call's own task, behind a verifier that names no user."""

import asyncio
import time
from pathlib import Path

from mcp.server import MCPServer
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.mcpserver import Context
from pydantic import BaseModel

from mcp_replicas import Counter, replayable


class OneClient:
    async def verify_token(self, token):
        return AccessToken(token=token, client_id="client", scopes=[])


class Nothing(BaseModel):
    pass


auth = AuthSettings(issuer_url="http://127.0.0.1", resource_server_url=None)
mcp = MCPServer("stragglers", auth=auth, token_verifier=OneClient())


@mcp.tool()
@replayable
async def in_executor(name: str) -> int:
    return await asyncio.get_running_loop().run_in_executor(None, Counter(name).add_sync)


@mcp.tool()
@replayable
async def in_thread(name: str, folder: str) -> int:
    def add():
        while not Path(folder, "gate").exists():
            time.sleep(0.01)
        try:
            return Counter(name).add_sync()
        finally:
            Path(folder, "written").touch()

    try:
        return await asyncio.to_thread(add)
    except asyncio.CancelledError:
        Path(folder, "cancelled").touch()
        raise


@mcp.tool()
async def ask(ctx: Context) -> str:
    return (await ctx.elicit("Still there?", Nothing)).action


@mcp.tool()
async def flood(ctx: Context) -> None:
    await ctx.close_sse_stream()
    for step in range(20):
        await ctx.report_progress(step, message="x" * 100_000)
