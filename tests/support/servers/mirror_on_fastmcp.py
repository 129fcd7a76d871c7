"""The main tool and the middleware of mirror.py, on FastMCP."""

from pathlib import Path

from fastmcp import Context, FastMCP
from fastmcp.server.auth import AccessToken, TokenVerifier
from fastmcp.server.dependencies import get_http_request
from mirror import claims_of, reflect, with_middleware

from mcp_replicas import replayable


class Verifier(TokenVerifier):
    async def verify_token(self, token):
        return AccessToken(**claims_of(token))


class Mirror(FastMCP):
    def http_app(self, **options):
        return with_middleware(super().http_app(**options))


mcp = Mirror("mirror", auth=Verifier())


@mcp.tool(output_schema=None)
@replayable
async def mirror(gate: Path, ctx: Context, text: str = "", times: int = 1) -> str:
    return await reflect(gate, text, times, get_http_request(), ctx.report_progress, ctx.error)
