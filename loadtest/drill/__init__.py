"""Runs the load test and its checker once for each fault."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mcp_replicas.errors import SetupError
from mcp_replicas.stack.stack import Stack

from ..findings import Finding, Words, find
from ..history import Call
from ..load import generate_load
from ..own_stack import plan_for
from ..report import write_report
from ..result import Result, judge, violations
from ..run import require_writable
from .faults import FAULTS, Fault, recover

CALM_SECONDS = 2.0
LONGEST_CALL = 20.0


def main(stack: Stack, names: Sequence[str], users: int, out: Path) -> int:
    for name in names:
        if name not in FAULTS:
            raise SetupError(f"There is no fault {name!r}. Choose from: {', '.join(FAULTS)}")
        if FAULTS[name].lacks(stack):
            raise SetupError(f"{name} needs {FAULTS[name].needs}")
    require_writable(out)
    deployment, results = stack.deployment, []
    print(f"Drilling {deployment.url} ({deployment.profile}, {deployment.runtime}) with {users} users\n")
    print(_line(_COLUMNS), flush=True)
    for name in names or FAULTS:
        if FAULTS[name].lacks(stack):
            print(f"{name:<21}skipped: needs {FAULTS[name].needs}", flush=True)
            continue
        results.append(result := _drill(Stack.running(deployment.folder), name, users))
        print("\n".join([_line(_row(result)), *violations(result.verdict)]), flush=True)
    summary = [dict(zip(_COLUMNS, _row(result), strict=True)) for result in results]
    page, data = write_report(results, out, name="drill", title="Fault drills", summary=summary)
    failed = sum(not result.verdict.passed for result in results)
    calls = sum(result.figures.calls for result in results)
    print(f"\n{'FAIL' if failed else 'PASS'}: {len(results) - failed} of {len(results)} drills held, {calls:,} calls.")
    print(f"Report: {page} (and {data.suffix})")
    return int(bool(failed))


def _drill(stack: Stack, name: str, users: int) -> Result:
    # Faults replace replicas, so their names are not checked.
    plan = replace(plan_for(stack, users=users, faults=True), replicas=())
    marks: list[tuple[float, str]] = []
    with generate_load(plan) as load:
        time.sleep(CALM_SECONDS)
        FAULTS[name].inject(stack, lambda label: marks.append((time.monotonic(), label)))
        recover(stack)
        time.sleep(CALM_SECONDS)
        recovered = time.monotonic()
        time.sleep(CALM_SECONDS / 2)
    result = judge(plan, load.history, title=name, marks=marks)
    promises = _promises(FAULTS[name], load.history.calls, recovered, is_sticky=plan.profile == "sticky")
    return replace(result, verdict=replace(result.verdict, findings=(*result.verdict.findings, *promises)))


def _promises(fault: Fault, calls: Sequence[Call], recovered: float, *, is_sticky: bool) -> list[Finding]:
    """What the stack promises beyond the counts. A sticky session is not promised to outlive its replica."""
    words = Words(min((call.start for call in calls), default=0))
    errors = [call for call in calls if call.outcome != "ok" and not (is_sticky and call.era == "legacy")]
    tolerated = {"nothing": (), "calls under way": (True,), "any call": (True, False)}[fault.may_fail]
    return [
        find("fault_seen", [call for call in errors if call.under_way not in tolerated], words.error),
        find("slow", [call for call in calls if call.end - call.start > LONGEST_CALL], words.call),
        find("unrecovered", [call for call in errors if call.start > recovered], words.error),
    ]


_COLUMNS = ("fault", "calls", "errors", "cut under way", "lost", "duplicated", "longest stall", "verdict")


def _row(result: Result) -> tuple[str, ...]:
    figures, verdict = result.figures, result.verdict
    counts = (figures.calls, figures.plain_errors, figures.under_way_errors, verdict.lost, verdict.duplicated)
    stall = f"{figures.slowest_ms / 1000:.1f} s"
    return (result.title, *(f"{count:,}" for count in counts), stall, "pass" if verdict.passed else "FAIL")


def _line(cells: Sequence[str]) -> str:
    widths = (max(len(column), 7) + 2 for column in _COLUMNS[1:])
    return f"{cells[0]:<19}" + "".join(cell.rjust(width) for cell, width in zip(cells[1:], widths, strict=True))
