"""What is known about a client, and the kernel's `Connection` made from it."""

import functools
from contextlib import AsyncExitStack
from typing import NamedTuple

import anyio
from mcp.server.connection import Connection
from mcp.server.runner import aclose_shielded
from mcp.shared.dispatcher import Outbound
from mcp_types import ClientCapabilities, InitializeRequestParams
from pydantic_core import from_json

CACHED_BYTES = 4096


class Facts(NamedTuple):
    version: str
    params: InitializeRequestParams | None = None
    capabilities: ClientCapabilities | None = None


def of_handshake(text: bytes) -> Facts:
    """From `[negotiated version, initialize params]`. Raises `ValidationError`."""
    return _of_handshake(text) if len(text) < CACHED_BYTES else _of_handshake.__wrapped__(text)


@functools.lru_cache(maxsize=256)
def _of_handshake(text: bytes) -> Facts:
    version, raw = from_json(text)
    params = InitializeRequestParams.model_validate(raw, by_name=False)
    return Facts(version, params, params.capabilities)


class LightConnection(Connection):
    """Born ready, and makes its event and exit stack only if a handler uses them: most never do."""

    def __init__(self, facts: Facts, outbound: Outbound, session_id: str | None = None) -> None:
        self.outbound = outbound
        self.session_id = session_id
        self.state = {}
        self.learn(facts)

    def learn(self, facts: Facts) -> None:
        self.protocol_version, self.client_params, self.client_capabilities = facts

    @property
    def has_standalone_channel(self) -> bool:
        return self.session_id is not None

    @property
    def initialize_accepted(self) -> bool:
        return True

    @property
    def initialized(self) -> anyio.Event:  # type: ignore[override]
        event = anyio.Event()
        event.set()
        return event

    @functools.cached_property
    def exit_stack(self) -> AsyncExitStack:  # type: ignore[override]
        return AsyncExitStack()

    async def close(self) -> None:
        if "exit_stack" in self.__dict__:
            await aclose_shielded(self)
