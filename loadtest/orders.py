"""What one Locust process is told. It goes through standard input, which no process list shows."""

import json
from dataclasses import asdict, dataclass
from typing import Literal, Self

from .answers import TIMEOUT_SECONDS
from .workload import Workload

# A user that is told to stop may still have a handshake, a call and a DELETE to finish.
STOP_SECONDS = 3 * TIMEOUT_SECONDS + 5


@dataclass(frozen=True)
class Orders:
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
