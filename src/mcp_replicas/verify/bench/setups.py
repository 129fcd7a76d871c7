"""The contenders, and the ways in which a case may deploy them."""

import os
from typing import Any, Literal, Self

from pydantic import BaseModel

from ...settings import ProfileName

VARIABLE = "BENCH_SETUP"
TOKEN = "benchmark-token"


class Setup(BaseModel, frozen=True):
    name: str
    app: Literal["ours", "sdk", "fastmcp", "floor"]
    is_tuned: bool = True
    has_our_gc: bool = False
    profile: ProfileName = "stateless"
    """With any other, a peer keeps sessions in its memory."""
    replicas: int = 1
    tools: int = 10
    has_auth: bool = False
    needs_sse: bool = False
    """With `json_response=True`, a peer can send neither progress nor questions."""
    redis_url: str = ""

    @classmethod
    def of_this_replica(cls) -> Self:
        return cls.model_validate_json(os.environ[VARIABLE])

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)


OURS = Setup(name="mcp-replicas", app="ours")
TUNED = Setup(name="SDK, tuned", app="sdk")
TUNED_GC = Setup(name="SDK, tuned, our GC", app="sdk", has_our_gc=True)
DEFAULTS = Setup(name="SDK, defaults", app="sdk", is_tuned=False)
FASTMCP = Setup(name="FastMCP, JSON", app="fastmcp")
FLOOR = Setup(name="bare ASGI (floor)", app="floor")


def pair(**changes: Any) -> list[Setup]:
    return [OURS.but(**changes), TUNED.but(**changes)]
