"""The outcome, as text, as JSON and as an exit code. Every line passes through the redactor here."""

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from .redaction import Redactor
from .verdict import Status, Verdict

SECTIONS: dict[Status, str] = {"finding": "findings", "note": "notes", "skipped": "skipped", "passed": "passed"}
INDENT = " " * 9


@dataclass
class Report:
    url: str = ""
    redactor: Redactor = field(default_factory=Redactor)
    verdicts: dict[str, Verdict] = field(default_factory=dict)
    replicas: list[str] = field(default_factory=list)
    error: str | None = None

    @property
    def exit_code(self) -> int:
        if self.error:
            return 2
        return 1 if any(verdict.status == "finding" for verdict in self.verdicts.values()) else 0

    def as_json(self) -> str:
        clean = self.redactor.clean
        document = {
            "url": clean(self.url),
            "error": self.error and clean(self.error),
            "replicas": [clean(name) for name in self.replicas],
            **{section: list(self._entries(status)) for status, section in SECTIONS.items()},
        }
        return json.dumps(document, indent=2)

    def as_text(self) -> str:
        clean = self.redactor.clean
        if self.error:
            return clean(f"Could not examine {self.url or 'the server'}: {self.error}")
        answered_by = f", answered by {', '.join(self.replicas)}" if self.replicas else ""
        tally = Counter(verdict.status for verdict in self.verdicts.values())
        totals = ", ".join(f"{section}: {tally[status]}" for status, section in SECTIONS.items())
        return "\n".join([clean(f"Examined {self.url}{answered_by}"), "", *self._lines(), "", totals.capitalize()])

    def _lines(self) -> Iterator[str]:
        # Findings come last, where a terminal leaves them in view.
        for status in reversed(SECTIONS):
            for entry in self._entries(status):
                yield f"{status.upper():<{len(INDENT)}}{entry['check']}: {entry['summary']}"
                yield from (f"{INDENT}- {line}" for line in entry["evidence"])
                if entry["fix"]:
                    yield f"{INDENT}Fix: {entry['fix']}"

    def _entries(self, status: Status) -> Iterator[dict[str, Any]]:
        clean = self.redactor.clean
        for check, verdict in self.verdicts.items():
            if verdict.status == status:
                evidence = [clean(line) for line in verdict.evidence]
                yield {"check": check, "summary": clean(verdict.summary), "evidence": evidence, "fix": verdict.fix}
