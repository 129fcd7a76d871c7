"""Runs the load test and its checker once for each fault."""

import time
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...deploy.stack import Stack
from ...errors import SetupError
from ...settings import PROFILES
from ...tables import format_table
from ..checker.findings import Finding, Words, find
from ..checker.history import Call
from ..load.generator import generate_load, require_writable
from ..load.plan import plan_for
from ..reports.report import write_report
from ..reports.result import RunResult, judge, violations
from .faults import FAULTS, Fault, recover
from .tolerance import was_not_replayed

CALM_SECONDS = 2.0
LONGEST_CALL = 20.0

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
# Each row is printed as its drill ends, so the widths are fixed beforehand.
_WIDTHS = (max(map(len, FAULTS)), *(max(len(column), 7) for column in _COLUMNS[1:]))


def main(stack: Stack, names: Sequence[str], users: int, out: Path) -> int:
    """No names means every fault that the stack allows. Returns 1 if any drill failed."""
    for name in names:
        if name not in FAULTS:
            raise SetupError(f"There is no fault {name!r}. Choose from: {', '.join(FAULTS)}")
        lacking = FAULTS[name].lacks(stack)
        if lacking:
            raise SetupError(f"{name} needs {lacking}")
    require_writable(out)
    deployment, results, summary = stack.deployment, [], []
    print(f"Drilling {deployment.url} ({deployment.profile}, {deployment.runtime}) with {users} users\n")
    print(_line(_COLUMNS), flush=True)
    for name in names or FAULTS:
        lacking = FAULTS[name].lacks(stack)
        if lacking:
            print(format_table([(name, f"skipped: needs {lacking}")], min_widths=_WIDTHS), flush=True)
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
    return 1 if failed else 0


def _drill(stack: Stack, name: str, users: int) -> tuple[RunResult, Sequence[str]]:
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
    is_sticky = PROFILES[stack.deployment.profile].sessions == "memory"
    findings = promises(FAULTS[name], calls, began, recovered, is_sticky=is_sticky)
    result = replace(result, verdict=replace(result.verdict, findings=(*result.verdict.findings, *findings)))
    return result, _row(result, calls)


def promises(fault: Fault, calls: Sequence[Call], began: float, recovered: float, *, is_sticky: bool) -> list[Finding]:
    """Checks what the stack promises beyond the counts.

    Only the calls that the fault tolerates may fail, none may hang, and none may fail once the stack has recovered.
    A sticky session is not promised to outlive its replica.
    """
    words = Words(min((call.start for call in calls), default=0))
    errors = [call for call in calls if call.outcome != "ok" and not (is_sticky and call.era == "legacy")]
    return [
        find("fault_seen", [call for call in errors if not fault.may_fail(call, began)], words.error),
        find("slow", [call for call in calls if call.end - call.start > LONGEST_CALL], words.call),
        find("unrecovered", [call for call in errors if call.start > recovered], words.error),
    ]


def _row(result: RunResult, calls: Sequence[Call]) -> tuple[str, ...]:
    figures, verdict = result.figures, result.verdict
    not_replayed = sum(was_not_replayed(call) and not call.under_way for call in calls)
    errors = figures.plain_errors - not_replayed
    counts = (figures.calls, errors, not_replayed, figures.under_way_errors, verdict.lost, verdict.duplicated)
    stall = f"{figures.slowest_ms / 1000:.1f} s"
    return (result.title, *(f"{count:,}" for count in counts), stall, "pass" if verdict.passed else "FAIL")


def _line(cells: Sequence[str]) -> str:
    return format_table([cells], min_widths=_WIDTHS, align_right=True)
