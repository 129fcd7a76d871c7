"""An MCP client of either era that hides nothing and never retries."""

import contextlib
import itertools
import json
from typing import NamedTuple

import httpx2

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
CAPABILITIES = {"elicitation": {"form": {}}, "sampling": {}, "roots": {}}
CLIENT_INFO = {"name": "tests", "version": "1"}


class Event(NamedTuple):
    id: str | None
    message: dict | None  # None in a priming event


def events(response):
    fields = {}
    for line in response.iter_lines():
        if line and not line.startswith(":"):
            name, _, value = line.partition(":")
            fields[name] = value.strip()
        elif not line and fields:
            yield Event(fields.get("id"), json.loads(fields["data"]) if fields.get("data") else None)
            fields = {}


def messages(response):
    return (event.message for event in events(response) if event.message)


def answer(response):
    """The JSON-RPC response, whether it came as JSON or at the end of a stream."""
    if response.headers["content-type"].startswith("text/event-stream"):
        return list(messages(response))[-1]
    return json.loads(response.read())


class Caller:
    """Every method takes `url=` to aim one message at one replica, and `headers=`, where None removes one."""

    def __init__(self, url, version=MODERN, headers=None, verify=False):
        self.url = url
        self.version = version
        self.headers = {"accept": "application/json, text/event-stream", "mcp-protocol-version": version}
        self.headers |= headers or {}
        self.http = httpx2.Client(
            timeout=30, verify=verify, trust_env=False, limits=httpx2.Limits(max_connections=None)
        )
        del self.http.headers["accept"]
        self._ids = itertools.count(1)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.http.close()

    @property
    def session(self):
        return self.headers.get("mcp-session-id")

    def initialize(self, **options):
        params = {"protocolVersion": self.version, "capabilities": CAPABILITIES, "clientInfo": CLIENT_INFO}
        response = self.request("initialize", params, **options)
        assert "result" in answer(response), response.text
        if session := response.headers.get("mcp-session-id"):
            self.headers["mcp-session-id"] = session
        assert self.post({"jsonrpc": "2.0", "method": "notifications/initialized"}, **options).status_code == 202
        return self

    def message(self, method, params=None, id=None):
        params = dict(params or {})
        if self.version == MODERN:
            envelope = {"protocolVersion": MODERN, "clientCapabilities": CAPABILITIES, "clientInfo": CLIENT_INFO}
            envelope = {f"io.modelcontextprotocol/{name}": value for name, value in envelope.items()}
            params["_meta"] = envelope | params.get("_meta", {})
        return {"jsonrpc": "2.0", "id": next(self._ids) if id is None else id, "method": method, "params": params}

    @contextlib.contextmanager
    def open(self, http_method, message=None, url=None, headers=None):
        """A response whose body has not been read."""
        routing = {}
        if self.version == MODERN and message and "method" in message:
            params = message.get("params", {})
            routing = {"mcp-method": message["method"], "mcp-name": params.get("name") or params.get("uri")}
        merged = {
            name: value for name, value in (self.headers | routing | (headers or {})).items() if value is not None
        }
        with self.http.stream(http_method, url or self.url, json=message, headers=merged) as response:
            yield response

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
