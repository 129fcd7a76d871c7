"""One session as both Python clients hold it. It runs under either SDK, so it reads messages in their wire form."""

import asyncio

from mcp.types import ElicitResult

PATIENCE = 10  # seconds for a session, so that a lost message fails it instead of hanging it
READ_SECONDS = 300  # as in the HTTP client that either SDK makes for itself


def wire(model):
    return model.model_dump(mode="json", by_alias=True, exclude_none=True)


class Conversation:
    def __init__(self, seat):
        self.seat = seat
        self.uri = f"seats://{seat}"
        self.transcript = {"results": [], "questions": [], "progress": [], "changes": [], "replicas": []}
        self.stream_open = asyncio.Event()
        self.last_change = asyncio.Event()

    async def on_response(self, response):
        self.transcript["replicas"].append(response.headers.get("x-replica"))
        if response.request.method == "GET" and response.is_success:
            self.stream_open.set()

    async def on_question(self, context, params):
        self.transcript["questions"].append(params.message)
        return ElicitResult(action="accept", content={"name": f"guest {self.seat}"})

    async def on_progress(self, progress, total, message):
        self.transcript["progress"].append([progress, total, message])

    async def on_message(self, message):
        if isinstance(message, Exception):
            self.transcript.setdefault("errors", []).append(repr(message))
            return
        notification = wire(message)
        if notification["method"].endswith(("/updated", "/list_changed")):
            self.transcript["changes"].append([notification["method"], notification.get("params", {}).get("uri")])
        if notification["method"] == "notifications/resources/list_changed":
            self.last_change.set()

    async def hold(self, client):
        self.transcript["tools"] = [tool.name for tool in (await client.list_tools()).tools]
        await self.call(client, "add", {"a": self.seat, "b": 100})
        await self.call(client, "book", {"seat": self.seat})
        await self.call(client, "climb", {"steps": 3}, progress_callback=self.on_progress)
        await self.call(client, "announce", {"seat": self.seat})
        await self.last_change.wait()
        self.transcript["resource"] = (await client.read_resource(self.uri)).contents[0].text

    async def call(self, client, tool, arguments, **options):
        result = wire(await client.call_tool(tool, arguments, **options))
        self.transcript["results"].append(result.get("structuredContent", result))


async def transcripts(session, count):
    """Hold sessions one after another, since a list change reaches every session that is open."""
    conversations = [Conversation(seat) for seat in range(count)]
    for conversation in conversations:
        async with asyncio.timeout(PATIENCE):
            await session(conversation)
    return [conversation.transcript for conversation in conversations]
