"""What came back for one request, read with no trust in its shape."""

import re
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import httpx2
from pydantic_core import from_json

Json = dict[str, Any]

EVENT_END = re.compile(rb"\r\n\r\n|\n\n|\r\r")


@dataclass(frozen=True)
class Reply:
    status: int = 0
    headers: httpx2.Headers = field(default_factory=httpx2.Headers)
    message: Json = field(default_factory=dict)  # the JSON-RPC response, where there was one
    text: str = ""
    failure: str | None = None  # why no whole answer arrived

    @property
    def result(self) -> Json:
        return as_object(self.message.get("result"))

    @property
    def error(self) -> Json:
        return as_object(self.message.get("error"))

    @property
    def succeeded(self) -> bool:
        return self.status == 200 and "result" in self.message

    @property
    def redirected(self) -> bool:
        return 300 <= self.status < 400

    @property
    def turned_away(self) -> bool:
        """Refused for its Host, its Accept header or its path, each of which has a check of its own."""
        return self.redirected or self.status in (406, 421)

    @property
    def bars_more(self) -> bool:
        """Asking again would only waste time or look like abuse."""
        return self.failure is not None or self.status in (401, 403, 429)

    @property
    def inconclusive(self) -> bool:
        """It says nothing about how a replica treats the message itself."""
        return self.bars_more or self.turned_away or self.status >= 500

    def __str__(self) -> str:
        if self.failure:
            return self.failure
        if self.error:
            return f"HTTP {self.status}, error {self.error.get('code')}: {self.error.get('message')}"
        if self.redirected:
            return f"HTTP {self.status} to {self.headers.get('location', 'nowhere').partition('?')[0]}"
        words = " ".join(texts_of(self.result)) or self.text
        return f"HTTP {self.status}: {words}" if words else f"HTTP {self.status}"


def as_object(value: object) -> Json:
    return value if isinstance(value, dict) else {}


def as_list(value: object) -> list[Any]:
    return value if isinstance(value, list) else []


def texts_of(result: Json) -> list[str]:
    """The text blocks of a tool's result."""
    texts = (as_object(block).get("text") for block in as_list(result.get("content")))
    return [text for text in texts if isinstance(text, str)]


def parse_json(text: str | bytes) -> object:
    """None where the text is not JSON. This parser also refuses deep nesting, so what it returns is safe to walk."""
    try:
        return from_json(text)
    except ValueError:
        return None


def is_event_stream(response: httpx2.Response) -> bool:
    return response.headers.get("content-type", "").lower().startswith("text/event-stream")


async def read_reply(response: httpx2.Response, chunks: AsyncIterator[bytes]) -> Reply:
    if not is_event_stream(response):
        body = b"".join([chunk async for chunk in chunks])
        return Reply(response.status_code, response.headers, _response_in(body), body.decode(errors="replace"))
    pending = b""
    async for chunk in chunks:
        *events, pending = EVENT_END.split(pending + chunk)
        for event in events:
            data = b"\n".join(line[5:] for line in event.splitlines() if line.startswith(b"data:"))
            if message := _response_in(data):
                return Reply(response.status_code, response.headers, message)
    return Reply(response.status_code, response.headers, text="an event stream that ended without an answer")


def _response_in(data: bytes) -> Json:
    message = as_object(parse_json(data))
    return message if message.get("jsonrpc") == "2.0" and ("result" in message or "error" in message) else {}
