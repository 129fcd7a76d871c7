"""The requests that are sent, and what their answers must hold."""

import json
from dataclasses import dataclass, replace
from typing import Any, Self

from ..client.protocol import LEGACY, MODERN, Conversation, Json
from .setups import TOKEN

CAPABILITIES: Json = {"elicitation": {"form": {}}}
ID = 1_000_000_000  # generators count up from it, which keeps a body's length
FAILURES = ('"isError":true', '"error":{')


class CheckFailed(Exception):
    """A contender's answers or its count were wrong, so its figures would mean nothing."""


@dataclass(frozen=True)
class Request:
    method: str
    params: Json
    expected: tuple[str, ...]
    is_modern: bool = True
    session: str = ""

    def legacy(self, session: str = "") -> Self:
        return replace(self, is_modern=False, session=session)

    @property
    def counts(self) -> bool:
        return str(self.params.get("name")).endswith("counter")

    @property
    def headers(self) -> dict[str, str]:
        headers = {
            "content-type": "application/json",
            "accept": "application/json, text/event-stream",
            "authorization": f"Bearer {TOKEN}",
            "mcp-protocol-version": MODERN if self.is_modern else LEGACY,
            "mcp-session-id": self.session,
        }
        if self.is_modern:
            headers |= {"mcp-method": self.method, "mcp-name": self.params.get("name") or self.params.get("uri", "")}
        return {name: value for name, value in headers.items() if value}

    @property
    def body(self) -> bytes:
        params = self.params
        if self.is_modern:
            envelope = {
                "io.modelcontextprotocol/protocolVersion": MODERN,
                "io.modelcontextprotocol/clientInfo": Conversation().client_info,
                "io.modelcontextprotocol/clientCapabilities": CAPABILITIES,
            }
            params = params | {"_meta": params.get("_meta", {}) | envelope}
        identity = {} if self.method.startswith("notifications/") else {"id": ID}
        return json.dumps({"jsonrpc": "2.0", **identity, "method": self.method, "params": params}).encode()

    def as_http(self, port: int) -> bytes:
        body = self.body
        headers = self.headers | {"host": f"127.0.0.1:{port}", "content-length": str(len(body))}
        lines = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        return f"POST /mcp HTTP/1.1\r\n{lines}\r\n".encode() + body

    def verify(self, status: int, body: bytes) -> None:
        text = body.decode()
        if status // 100 != 2 or any(word in text for word in FAILURES) or any(w not in text for w in self.expected):
            raise CheckFailed(f"{self.method} was answered with {status} {text[:300]}")


def tool(name: str, expected: str, **arguments: Any) -> Request:
    return Request("tools/call", {"name": name, "arguments": arguments}, (expected,))


def counter(name: str = "counter") -> Request:
    return Request("tools/call", {"name": name, "arguments": {"name": "bench"}}, ('"count":',))


INITIALIZE = Request("initialize", Conversation(LEGACY, CAPABILITIES).opening()["params"], ('"serverInfo"',)).legacy()
INITIALIZED = Request("notifications/initialized", {}, ())
