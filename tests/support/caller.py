"""The project's MCP client, on httpx2, so that a test sees each raw response. It never retries."""

import contextlib
import json
from typing import NamedTuple

import httpx2

from mcp_replicas.verify.client import protocol
from mcp_replicas.verify.client.sse import SseParser, is_event_stream

MODERN, LEGACY = protocol.MODERN, protocol.LEGACY
CAPABILITIES = {"elicitation": {"form": {}}, "sampling": {}, "roots": {}}
CLIENT_INFO = {"name": "tests", "version": "1"}


class ParsedEvent(NamedTuple):
    id: str | None
    message: dict | None  # None in a priming event


def events(response):
    parser = SseParser()
    for chunk in response.iter_bytes():
        for event in parser.feed(chunk):
            yield ParsedEvent(event.id, json.loads(event.data) if event.data else None)


def messages(response):
    return (event.message for event in events(response) if event.message)


def answer(response):
    """The JSON-RPC response, whether it came as JSON or at the end of a stream."""
    if is_event_stream(response.headers):
        return list(messages(response))[-1]
    return json.loads(response.read())


class Caller:
    """Every method takes `url=` to aim one message at one replica, and `headers=`, where None removes one."""

    def __init__(self, url, version=MODERN, headers=None, verify=False):
        self.url = url
        self.version = version
        self.headers = {"accept": protocol.ACCEPT_BOTH, "mcp-protocol-version": version}
        self.headers |= headers or {}
        self.http = httpx2.Client(
            timeout=30, verify=verify, trust_env=False, limits=httpx2.Limits(max_connections=None)
        )
        del self.http.headers["accept"]
        self._conversation = protocol.Conversation(version, CAPABILITIES, client_info=CLIENT_INFO)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()

    @property
    def session(self):
        return self.headers.get("mcp-session-id")

    def initialize(self, **options):
        response = self.post(self._conversation.opening(), **options)
        assert "result" in answer(response), response.text
        if session := response.headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session
        assert self.post({"jsonrpc": "2.0", "method": "notifications/initialized"}, **options).status_code == 202
        return self

    def message(self, method, params=None, id=None):
        return self._conversation.message(method, params, id)

    def request_for(self, http_method, message=None, url=None, headers=None):
        merged = self._conversation.headers(message) | self.headers | (headers or {})
        merged = {name: value for name, value in merged.items() if value is not None}
        return self.http.build_request(http_method, url or self.url, json=message, headers=merged)

    def open(self, *arguments, **options):
        """A response whose body has not been read."""
        return contextlib.closing(self.http.send(self.request_for(*arguments, **options), stream=True))

    def send(self, http_method, message=None, **options):
        with self.open(http_method, message, **options) as response:
            response.read()
        return response

    def post(self, message, **options):
        return self.send("POST", message, **options)

    def request(self, method, params=None, id=None, **options):
        return self.post(self.message(method, params, id), **options)

    def call(self, tool, arguments=None, **options):
        """The JSON-RPC response."""
        return answer(self.request("tools/call", {"name": tool, "arguments": arguments or {}}, **options))

    def value(self, tool, arguments=None, **options):
        """The tool's structured result, which must be a success."""
        response = self.call(tool, arguments, **options)
        assert "structuredContent" in response.get("result", {}), response
        content = response["result"]["structuredContent"]
        return content["result"] if list(content) == ["result"] else content
