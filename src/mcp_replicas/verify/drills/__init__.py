"""Runs the load test and its checker once for each fault."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...deploy.stack import Stack
from ...errors import SetupError
from ..checker.findings import Finding, Words, find
from ..checker.history import Call
from ..load.load import generate_load
from ..load.own_stack import plan_for
from ..load.run import require_writable
from ..reports.report import write_report
from ..reports.result import Result, judge, violations
from .faults import FAULTS, Fault, recover
from .tolerance import was_not_replayed

CALM_SECONDS = 2.0
LONGEST_CALL = 20.0


def main(stack: Stack, names: Sequence[str], users: int, out: Path) -> int:
    for name in names:
        if name not in FAULTS:
            raise SetupError(f"There is no fault {name!r}. Choose from: {', '.join(FAULTS)}")
        if lacking := FAULTS[name].lacks(stack):
            raise SetupError(f"{name} needs {lacking}")
    require_writable(out)
    deployment, results, summary = stack.deployment, [], []
    print(f"Drilling {deployment.url} ({deployment.profile}, {deployment.runtime}) with {users} users\n")
    print(_line(_COLUMNS), flush=True)
    for name in names or FAULTS:
        if lacking := FAULTS[name].lacks(stack):
            print(f"{name:<21}skipped: needs {lacking}", flush=True)
            continue
        result, row = _drill(Stack.running(deployment.folder), name, users)
        results.append(result)
        summary.append(dict(zip(_COLUMNS, row, strict=True)))
        print("\n".join([_line(row), *violations(result.verdict)]), flush=True)
    page, data = write_report(results, out, name="drill", title="Fault drills", summary=summary)
    failed = sum(not result.verdict.passed for result in results)
    calls = sum(result.figures.calls for result in results)
    print(f"\n{'FAIL' if failed else 'PASS'}: {len(results) - failed} of {len(results)} drills held, {calls:,} calls.")
    print(f"Report: {page} (and {data.suffix})")
    return int(bool(failed))


def _drill(stack: Stack, name: str, users: int) -> tuple[Result, Sequence[str]]:
    """The judged run, and its row of the table."""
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
    calls, began = load.history.calls, marks[0][0]
    findings = promises(FAULTS[name], calls, began, recovered, is_sticky=plan.profile == "sticky")
    result = replace(result, verdict=replace(result.verdict, findings=(*result.verdict.findings, *findings)))
    return result, _row(result, calls)


def promises(fault: Fault, calls: Sequence[Call], began: float, recovered: float, *, is_sticky: bool) -> list[Finding]:
    """What the stack promises beyond the counts. A sticky session is not promised to outlive its replica."""
    words = Words(min((call.start for call in calls), default=0))
    errors = [call for call in calls if call.outcome != "ok" and not (is_sticky and call.era == "legacy")]
    return [
        find("fault_seen", [call for call in errors if not fault.may_fail(call, began)], words.error),
        find("slow", [call for call in calls if call.end - call.start > LONGEST_CALL], words.call),
        find("unrecovered", [call for call in errors if call.start > recovered], words.error),
    ]


_COLUMNS = (
    "fault",
    "calls",
    "errors",
    "not replayed",
    "cut under way",
    "lost",
    "duplicated",
    "longest stall",
    "verdict",
)


def _row(result: Result, calls: Sequence[Call]) -> tuple[str, ...]:
    figures, verdict = result.figures, result.verdict
    not_replayed = sum(was_not_replayed(call) and not call.under_way for call in calls)
    errors = figures.plain_errors - not_replayed
    counts = (figures.calls, errors, not_replayed, figures.under_way_errors, verdict.lost, verdict.duplicated)
    stall = f"{figures.slowest_ms / 1000:.1f} s"
    return (result.title, *(f"{count:,}" for count in counts), stall, "pass" if verdict.passed else "FAIL")


def _line(cells: Sequence[str]) -> str:
    widths = (max(len(column), 7) + 2 for column in _COLUMNS[1:])
    return f"{cells[0]:<19}" + "".join(cell.rjust(width) for cell, width in zip(cells[1:], widths, strict=True))
