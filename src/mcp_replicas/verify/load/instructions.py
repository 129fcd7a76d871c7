"""What one Locust process is told. It goes through standard input, which no process list shows."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self

from ..client.blocking import TIMEOUT_SECONDS
from .follow_ups import LAST_FOLLOW_UPS_SECONDS
from .workload import Workload

# A user that is told to stop may still have two handshakes, two calls, its follow-ups and a DELETE to finish.
STOP_SECONDS = 5 * TIMEOUT_SECONDS + LAST_FOLLOW_UPS_SECONDS + 5


@dataclass(frozen=True)
class Instructions:
    role: Literal["local", "master", "worker"]
    workload: Workload
    users: int
    workers: int
    history_file: str
    master_port: int
    web_host: str
    web_port: int | None
    """None means no web UI."""

    def encode(self) -> bytes:
        return json.dumps(asdict(self)).encode() + b"\n"

    @classmethod
    def decode(cls, line: bytes) -> Self:
        fields = json.loads(line)
        return cls(**fields | {"workload": Workload(**fields["workload"])})
