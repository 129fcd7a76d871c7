"""What the caller asks of a load test."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class Plan:
    url: str
    users: int = 50
    duration: float = 20.0
    """Seconds."""
    workers: int = 1
    replicas: tuple[str, ...] = ()
    """The names that must appear in `X-Replica`. Empty means that they are not checked."""
    profile: str | None = None
    """None means unknown: the workload follows what the server does."""
    faults: bool = False
    """Whether calls may fail. The counts must hold either way."""
    headers: Mapping[str, str] = field(default_factory=dict, repr=False)
    ca_file: Path | None = None
    tool: str | None = None
    """Load this tool instead of the counter service."""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    web: bool = False
    out: Path = Path("reports")
