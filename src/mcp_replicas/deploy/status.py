"""Each process's health, and each replica's load."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, get_args

from prometheus_client.parser import text_string_to_metric_families

from ..tables import format_table
from . import high_availability
from .runtime import Role, StackProcess
from .stack import Stack

_LOAD = {
    "mcp_replicas_calls_total": "calls",
    "mcp_replicas_running_calls": "running",
    "mcp_replicas_streams": "streams",
    "mcp_replicas_sessions": "sessions",
}


def totals(stack: Stack, replica: StackProcess) -> Counter[str]:
    """Each metric, summed over its labels."""
    sums: Counter[str] = Counter()
    for family in text_string_to_metric_families(stack.runtime.fetch(replica, "/metrics")):
        for sample in family.samples:
            sums[sample.name] += round(sample.value)
    return sums


def describe(stack: Stack) -> dict[str, Any]:
    """What `status --json` prints."""
    processes, rows = stack.runtime.processes(), []
    for process, problem in zip(processes, stack.health.unready_reasons(processes), strict=True):
        row: dict[str, Any] = {name: getattr(process, name) for name in ("role", "name", "pid", "address")}
        if problem is None and process.role == "redis" and stack.deployment.ha:
            problem = high_availability.why_closed(stack.runtime, process)
        row["healthy"] = problem is None
        if stack.is_outdated(process):
            row["outdated"] = True
        if process.is_stopping:
            row["leaving"] = True
        if problem:
            row["problem"] = problem
        elif process.role == "replica":
            sums = totals(stack, process)
            row["load"] = {name: sums[metric] for metric, name in _LOAD.items()}
        rows.append(row)
    deployment = stack.deployment
    rows.sort(key=lambda row: get_args(Role).index(row["role"]))
    return {
        "url": deployment.url,
        "profile": deployment.profile,
        "runtime": deployment.runtime,
        "unfinished": _unfinished(stack, processes),
        "processes": rows,
    }


def _unfinished(stack: Stack, processes: Sequence[StackProcess]) -> list[str]:
    """How the processes differ from the saved deployment."""
    roles, wanted = Counter(process.role for process in processes), stack.deployment.replicas
    leaving = sum(process.role == "replica" and process.is_stopping for process in processes)
    roles["replica"] -= leaving
    outdated = sum(stack.is_outdated(process) and not process.is_stopping for process in processes)
    found = []
    if outdated:
        found.append(f"other code or settings in {outdated} of {roles['replica']} replicas")
    if roles["replica"] != wanted:
        found.append(f"{roles['replica']} replicas instead of {wanted}")
    if leaving:
        found.append(f"{leaving} {'replica is' if leaving == 1 else 'replicas are'} leaving")
    if roles["trial"]:
        found.append("a trial replica")
    if not roles["nginx"]:
        found.append("no nginx")
    return found


def as_text(status: dict[str, Any]) -> str:
    rows = []
    for row in status["processes"]:
        load = ", ".join(f"{count:,} {name}" for name, count in row.get("load", {}).items())
        health = "healthy" if row["healthy"] else f"UNHEALTHY: {row['problem']}"
        if row.get("leaving"):
            health = "LEAVING" if row["pid"] else "LEAVING: has exited"
        if row.get("outdated"):
            health += ", OUTDATED"
        rows.append([row["role"], row["name"], f"pid {row['pid'] or '-'}", row["address"], f"{health}  {load}"])
    heading = f"{status['url']}  profile {status['profile']}, runtime {status['runtime']}"
    lines = [heading, format_table(rows, indent="  ")]
    if status["unfinished"]:
        lines.append(f"UNFINISHED: {'; '.join(status['unfinished'])}. Unless a command is still at work, run `up`.")
    return "\n".join(lines)
