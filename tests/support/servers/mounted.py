"""The workshop inside a user's own Starlette app."""

from starlette.applications import Starlette
from starlette.responses import PlainTextResponse
from starlette.routing import Mount, Route
from workshop import mcp

from mcp_replicas import Counter, create_app


async def visit(request):
    return PlainTextResponse(str(await Counter(request.path_params["name"]).add()))


app = create_app(mcp)
parent = Starlette(routes=[Route("/visit/{name}", visit), Mount("/tools", app)], lifespan=app.lifespan)
