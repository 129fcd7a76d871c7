"""What was measured. A figure's name ends in its unit."""

from dataclasses import dataclass, field
from statistics import median

Sample = dict[str, float]

REPLICA_CPU = "replica µs"
REDIS_CPU = "Redis µs"
NGINX_CPU = "nginx µs"
STACK_CPU = "whole stack µs"
RATE = "per second"
P50 = "p50 ms"
P99 = "p99 ms"
MEAN = "mean ms"
MEMORY = "total KiB"
TIME = "seconds"


@dataclass
class Result:
    suite: str
    case: str
    method: str
    runs: dict[str, dict[str, list[float]]] = field(default_factory=dict)
    """By contender, then by figure."""
    failure: str = ""

    def add(self, contender: str, sample: Sample) -> None:
        for figure, value in sample.items():
            self.runs.setdefault(contender, {}).setdefault(figure, []).append(value)

    def median(self, contender: str, figure: str) -> float:
        return median(self.runs[contender][figure])
