"""What a check concludes."""

from dataclasses import dataclass
from typing import Literal

Status = Literal["finding", "note", "skipped", "passed"]


class CannotExamine(Exception):
    """No check can be made; the message names the cause."""


@dataclass(frozen=True)
class Verdict:
    """Put a server's words last in a line of evidence: the report cuts long lines."""

    status: Status
    summary: str
    evidence: tuple[str, ...] = ()
    fix: str | None = None


def finding(summary: str, *evidence: str, fix: str) -> Verdict:
    """A fault that a client which follows the protocol will meet."""
    return Verdict("finding", summary, evidence, fix)


def note(summary: str, *evidence: str, fix: str) -> Verdict:
    """Behaviour that the protocol allows but that trips careless clients. It does not change the exit code."""
    return Verdict("note", summary, evidence, fix)


def skipped(reason: str) -> Verdict:
    return Verdict("skipped", reason)


def passed(summary: str) -> Verdict:
    return Verdict("passed", summary)
