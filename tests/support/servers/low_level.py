import contextlib

from mcp import types
from mcp.server import Server

from mcp_replicas import Counter


@contextlib.asynccontextmanager
async def lifespan(_):
    yield await Counter("low-level starts").add()


async def list_tools(ctx, params):
    region = {"type": "string", "x-mcp-header": "Region"}
    return types.ListToolsResult(
        tools=[types.Tool(name="count", input_schema={"type": "object", "properties": {"region": region}})]
    )


async def call_tool(ctx, params):
    count = await Counter(params.arguments["name"]).add()
    return types.CallToolResult(content=[], structured_content={"count": count, "starts": ctx.lifespan_context})


server = Server("low-level", lifespan=lifespan, on_list_tools=list_tools, on_call_tool=call_tool)
