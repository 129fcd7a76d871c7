"""Each process's health, and each replica's load."""

from collections import Counter
from typing import Any

from prometheus_client.parser import text_string_to_metric_families

from .runtime import Process
from .stack import Stack

_LOAD = {
    "mcp_replicas_calls_total": "calls",
    "mcp_replicas_running_calls": "running",
    "mcp_replicas_streams": "streams",
    "mcp_replicas_sessions": "sessions",
}


def totals(stack: Stack, replica: Process) -> Counter[str]:
    """Each metric, summed over its labels."""
    sums: Counter[str] = Counter()
    for family in text_string_to_metric_families(stack.runtime.fetch(replica, "/metrics")):
        for sample in family.samples:
            sums[sample.name] += round(sample.value)
    return sums


def describe(stack: Stack) -> dict[str, Any]:
    processes, rows = stack.runtime.processes(), []
    for process, obstacle in zip(processes, stack.health.obstacles(processes), strict=True):
        row: dict[str, Any] = {name: getattr(process, name) for name in ("role", "name", "pid", "address")}
        row["healthy"] = obstacle is None
        if obstacle:
            row["problem"] = obstacle
        elif process.role == "replica":
            sums = totals(stack, process)
            row["load"] = {name: sums[metric] for metric, name in _LOAD.items()}
        rows.append(row)
    deployment = stack.deployment
    rows.sort(key=lambda row: ("nginx", "replica", "redis", "sentinel").index(row["role"]))
    return {"url": deployment.url, "profile": deployment.profile, "runtime": deployment.runtime, "processes": rows}


def as_text(status: dict[str, Any]) -> str:
    lines = [f"{status['url']}  profile {status['profile']}, runtime {status['runtime']}"]
    for row in status["processes"]:
        load = ", ".join(f"{count:,} {name}" for name, count in row.get("load", {}).items())
        health = "healthy" if row["healthy"] else f"UNHEALTHY: {row['problem']}"
        lines.append(
            f"  {row['role']:<9}{row['name']:<14}pid {row['pid'] or '-':<8}{row['address']:<22}{health}  {load}"
        )
    return "\n".join(line.rstrip() for line in lines)
