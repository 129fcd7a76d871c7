"""MCP's two eras, as requests on the wire."""

from collections.abc import Mapping
from dataclasses import dataclass
from importlib.metadata import version
from itertools import count

import httpx2
from mcp.shared.inbound import MCP_METHOD_HEADER, MCP_NAME_HEADER, MCP_PROTOCOL_VERSION_HEADER, encode_header_value
from mcp.types import CLIENT_CAPABILITIES_META_KEY, CLIENT_INFO_META_KEY, PROTOCOL_VERSION_META_KEY

from .reply import Json, Reply, as_list
from .wire import SESSION_HEADER, Wire

MODERN = "2026-07-28"
LEGACY = "2025-11-25"
LEGACY_VERSIONS = ("2024-11-05", "2025-03-26", "2025-06-18", LEGACY)

CLIENT_INFO = {"name": "mcp-replicas-check", "version": version("mcp-replicas")}
ENVELOPE = {
    PROTOCOL_VERSION_META_KEY: MODERN,
    CLIENT_INFO_META_KEY: CLIENT_INFO,
    CLIENT_CAPABILITIES_META_KEY: {"elicitation": {"form": {}}},
}

request_ids = count(1)


@dataclass(frozen=True)
class Client:
    wire: Wire
    version: str
    session_id: str | None = None

    @property
    def headers(self) -> dict[str, str]:
        session = {SESSION_HEADER: self.session_id} if self.session_id else {}
        return {MCP_PROTOCOL_VERSION_HEADER: self.version, **session}

    def opening(self, url: httpx2.URL | None = None) -> httpx2.Request:
        """The first request that a client of this era sends."""
        if self.version == MODERN:
            return self.request("server/discover", url=url)
        params = {"protocolVersion": self.version, "capabilities": {}, "clientInfo": CLIENT_INFO}
        return self.wire.build("POST", {}, _message("initialize", params), url)

    def admitted_by(self, opening: Reply) -> "Client | None":
        """The client to go on with, if this answer to `opening()` shows that its era is served."""
        if self.version == MODERN:
            return self if MODERN in as_list(opening.result.get("supportedVersions")) else None
        if opening.result.get("protocolVersion") not in LEGACY_VERSIONS:
            return None
        return Client(self.wire, opening.result["protocolVersion"], opening.headers.get(SESSION_HEADER))

    def request(
        self,
        method: str,
        params: Json | None = None,
        headers: Mapping[str, str] | None = None,
        url: httpx2.URL | None = None,
    ) -> httpx2.Request:
        params, headers = dict(params or {}), {**self.headers, **(headers or {})}
        if self.version == MODERN:
            params["_meta"] = ENVELOPE
            headers[MCP_METHOD_HEADER] = method
            if method == "tools/call":
                headers[MCP_NAME_HEADER] = encode_header_value(params["name"])
        return self.wire.build("POST", headers, _message(method, params), url)

    async def ask(self, method: str, params: Json | None = None) -> Reply:
        return await self.wire.send(self.request(method, params))


def _message(method: str, params: Json) -> Json:
    identity = {} if method.startswith("notifications/") else {"id": next(request_ids)}
    return {"jsonrpc": "2.0", **identity, "method": method, "params": params}
