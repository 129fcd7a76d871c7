"""A judged run, and its short form for a terminal."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from ...tables import format_table
from ..checker.checker import check
from ..checker.findings import Verdict
from ..checker.history import History
from ..client.target import public_url
from ..load.plan import Plan
from .figures import Figures

Mark = tuple[float, str]
"""A moment of a run, such as that of a fault, and a label for it."""


@dataclass(frozen=True)
class RunResult:
    """All that a report shows. It holds neither the plan's headers nor its arguments."""

    title: str
    url: str
    profile: str | None
    users: int
    final: int | None
    figures: Figures
    verdict: Verdict
    marks: tuple[Mark, ...]
    """In seconds since the first call."""


def judge(plan: Plan, history: History, *, title: str = "Load test", marks: Sequence[Mark] = ()) -> RunResult:
    """Measures a history and has the checker judge it. The moments of `marks` are by `time.monotonic()`."""
    origin = min((call.start for call in history.calls), default=0.0)
    return RunResult(
        title=title,
        url=public_url(plan.url),
        profile=plan.profile,
        users=plan.users,
        final=history.final,
        figures=Figures(history.calls, origin),
        verdict=check(history, replicas=plan.replicas, profile=plan.profile, faults=plan.faults),
        marks=tuple((moment - origin, label) for moment, label in marks),
    )


def describe(result: RunResult) -> str:
    """What `loadtest` prints at its end."""
    figures, verdict = result.figures, result.verdict
    shares = ", ".join(f"{name} {count / figures.ok:.1%}" for name, count in figures.replicas.items())
    rows = [
        ("calls", f"{figures.calls:,}: {figures.ok:,} ok, {figures.failed:,} failed, {figures.unknown:,} unknown"),
        ("rate", f"{figures.rate:,.0f} a second for {figures.seconds:.1f} s"),
        ("latency", f"p50 {figures.p50_ms:,.1f} ms, p99 {figures.p99_ms:,.1f} ms"),
        ("replicas", shares or "none answered"),
    ]
    if figures.sessions:
        rows.append(("sessions", f"{figures.sessions:,}, of which {figures.lost_sessions:,} lost"))
    if result.final is not None:
        rows.append(("counter", f"ended at {result.final:,}: {verdict.lost:,} lost, {verdict.duplicated:,} duplicated"))
    rows.append(("verified", "; ".join(finding.text for finding in verdict.findings if not finding.count)))
    rows += [("not verified", blind_spot) for blind_spot in verdict.unverified]
    return "\n".join([format_table(rows, min_widths=[12], wrap_at=100), *violations(verdict), "", conclusion(result)])


def violations(verdict: Verdict) -> Iterator[str]:
    for finding in verdict.violations:
        yield f"\nVIOLATED      {finding.text}"
        yield from (f"  - {example}" for example in finding.examples)


def conclusion(result: RunResult) -> str:
    verdict = result.verdict
    if not verdict.passed:
        return f"FAIL: {len(verdict.violations)} of {len(verdict.findings)} rules did not hold."
    if result.final is None:
        return "PASS: the calls were answered. Their effects were not checked."
    return "PASS: the counts are consistent."
