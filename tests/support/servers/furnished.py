"""A server that uses all that the SDK offers around tools, and imports nothing of ours."""

import asyncio
import contextlib
import logging
import os

from mcp import MCPError
from mcp.server import MCPServer
from mcp.server.auth.middleware.auth_context import get_access_token
from mcp.server.auth.provider import AccessToken
from mcp.server.auth.settings import AuthSettings
from mcp.server.extension import Extension, MethodBinding
from mcp.server.mcpserver import Context
from mcp.server.request_state import RequestStateSecurity
from mcp.server.subscriptions import InMemorySubscriptionBus, ResourceUpdated
from mcp.types import InputRequiredResult, RequestParams
from opentelemetry import trace
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from redis.asyncio import Redis
from starlette.responses import JSONResponse

redis = Redis.from_url(os.environ["MCP_REPLICAS_REDIS_URL"], socket_timeout=None)
spans = InMemorySpanExporter()


class PubSubBus(InMemorySubscriptionBus):
    async def publish(self, event):
        await redis.publish("own-bus", event.uri)

    async def relay(self, subscription):
        async for message in subscription.listen():
            if message["type"] == "message":
                await super().publish(ResourceUpdated(message["data"].decode()))


bus = PubSubBus()


@contextlib.asynccontextmanager
async def lifespan(_):
    # As late as a user could: the app has long been built.
    trace.set_tracer_provider(provider := TracerProvider())
    provider.add_span_processor(SimpleSpanProcessor(spans))
    async with redis.pubsub() as subscription:
        await subscription.subscribe("own-bus")
        relay = asyncio.create_task(bus.relay(subscription))
        logging.warning("lifespan entered")
        yield {"pool": "open"}
        relay.cancel()
    logging.warning("lifespan left")


async def forbid_shouting(ctx, call_next):
    if "x-shout" in ctx.request.headers:
        raise MCPError(1, f"No shouting at {ctx.method}")
    return await call_next(ctx)


class Weather(Extension):
    identifier = "com.example/weather"

    def extension_lifespan(self):
        return contextlib.nullcontext("sunny")

    def methods(self):
        async def today(ctx, params):
            return {"sky": ctx.extension_state(self)}

        return [MethodBinding("weather/today", RequestParams, today)]


class Verifier:
    async def verify_token(self, token):
        scopes = {"ann": ["use"], "bob": ["use"], "guest": []}.get(token)
        return None if scopes is None else AccessToken(token=token, client_id="app", subject=token, scopes=scopes)


mcp = MCPServer(
    "furnished",
    lifespan=lifespan,
    middleware=[forbid_shouting],
    extensions=[Weather()],
    subscriptions=bus,
    request_state_security=RequestStateSecurity(keys=["the server's own key for requestState"]),
    token_verifier=Verifier(),
    auth=AuthSettings(
        issuer_url="https://issuer.invalid",
        resource_server_url="https://furnished.invalid/mcp",
        required_scopes=["use"],
        validate_token_resource=False,
    ),
)


@mcp.tool()
def surroundings(ctx: Context) -> list[str]:
    with trace.get_tracer(__name__).start_as_current_span("inside"):
        return [ctx.request_context.lifespan_context["pool"], get_access_token().subject]


@mcp.tool()
async def touch(uri: str, ctx: Context) -> str:
    await ctx.notify_resource_updated(uri)
    return uri


@mcp.tool()
async def in_two_rounds(ctx: Context) -> str | InputRequiredResult:
    return ctx.request_state or InputRequiredResult(request_state="remembered")


@mcp.custom_route("/spans/{trace_id}", ["GET"])
async def spans_of(request):
    wanted = int(request.path_params["trace_id"], 16)
    return JSONResponse([span.name for span in spans.get_finished_spans() if span.context.trace_id == wanted])
