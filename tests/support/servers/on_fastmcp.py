import contextlib

from fastmcp import Context, FastMCP
from fastmcp.server.auth.providers.jwt import StaticTokenVerifier
from fastmcp.server.dependencies import get_http_headers
from fastmcp.server.middleware import Middleware
from fastmcp.server.sessions import UserSession

from mcp_replicas import Counter, replayable


@contextlib.asynccontextmanager
async def lifespan(_):
    yield {"pool": "open"}


class Welcome(Middleware):
    async def on_initialize(self, context, call_next):
        await context.fastmcp_context.set_state("welcomed", True)
        return await call_next(context)


def build(**options):
    mcp = FastMCP("on-fastmcp", lifespan=lifespan, middleware=[Welcome()], **options)

    @mcp.tool
    async def swap(value: str, ctx: Context) -> list[str | None]:
        before = await ctx.get_state("value")
        await ctx.set_state("value", value)
        return [before, await ctx.get_state("value")]

    @mcp.tool
    async def swap_for_user(value: str, session: UserSession) -> list[str | None]:
        before = await session.get("value")
        await session.set("value", value)
        return [before]

    @mcp.tool
    async def surroundings(ctx: Context) -> list[str | bool | None]:
        return [ctx.lifespan_context["pool"], get_http_headers().get("x-note"), await ctx.get_state("welcomed")]

    def ordinary(name: str, marks: str) -> int:
        with open(marks, "a") as file:
            file.write(".")
        return Counter(name).add_sync()

    mcp.tool(ordinary)
    mcp.tool(ordinary, name="read_only", annotations={"readOnlyHint": True})

    @mcp.tool(name="replayable")
    @replayable
    def safe(name: str, marks: str) -> int:
        return ordinary(name, marks)

    @mcp.tool
    async def ask(ctx: Context) -> str:
        return (await ctx.elicit("Who?", str)).data

    @mcp.tool
    async def chatter(ctx: Context) -> None:
        await ctx.report_progress(1, 2)
        await ctx.info("quiet")
        await ctx.error("loud")

    @mcp.tool
    async def hide_chatter(ctx: Context) -> None:
        await ctx.disable_components(names={"chatter"}, components={"tool"})

    return mcp


mcp = build()
guarded = build(auth=StaticTokenVerifier({name: {"client_id": "app", "sub": name} for name in ("ann", "bob")}))
