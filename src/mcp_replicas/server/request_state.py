"""One `requestState` key for all replicas, so that a multi-round call can end on any of them."""

import contextlib
import secrets

from mcp.server.request_state import AESGCMRequestStateCodec, InvalidRequestState, RequestStateCodec

from ..errors import SetupError
from ..redis.client import Link
from ..settings import Settings

GENERATED = "generated"


class KeyRing:
    """The keys of `state_keys`, where "generated" stands for the one that the first worker left in Redis."""

    def __init__(self, settings: Settings) -> None:
        self._keys = [key.get_secret_value() for key in settings.state_keys]
        self._generated = secrets.token_hex(32)
        self.codec = self._build()

    async def agree(self, link: Link) -> None:
        """Repeated, so that a Redis that lost the key gets it back."""
        if GENERATED in self._keys:
            key = link.prefix + "state-key"  # GET first, since a full Redis refuses even a SET that would do nothing
            earlier = await link.call("GET", key) or await link.call("SET", key, self._generated, "NX", "GET")
            if earlier and earlier.decode() != self._generated:
                self._generated = earlier.decode()
                self.codec = self._build()

    def _build(self) -> RequestStateCodec:
        try:
            return AESGCMRequestStateCodec([self._generated if key == GENERATED else key for key in self._keys])
        except ValueError as error:
            raise SetupError(f"MCP_REPLICAS_STATE_KEYS: {error}") from None


class SharedCodec:
    def __init__(self, ring: KeyRing, own: RequestStateCodec) -> None:
        self._ring = ring
        self._own = own

    def seal(self, payload: bytes) -> str:
        return self._ring.codec.seal(payload)

    def unseal(self, token: str) -> bytes:
        try:
            return self._ring.codec.unseal(token)
        except InvalidRequestState:
            with contextlib.suppress(InvalidRequestState):
                return self._own.unseal(token)
            raise
