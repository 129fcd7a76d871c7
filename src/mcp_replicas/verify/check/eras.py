"""Does every replica serve both the clients that shake hands and the clients that do not?"""

from .survey import Era, Survey
from .verdict import Verdict, finding, passed, skipped


def check_eras(survey: Survey) -> Verdict:
    if evidence := [line for era in survey.eras if (line := _refusal(era))]:
        return finding(
            "A protocol era is missing, on some replicas or on all",
            *evidence,
            fix="Run the same release on every replica, built on an SDK that serves both `initialize` and "
            "`server/discover`, and let the Mcp-* headers through the proxy.",
        )
    if survey.refusals:
        return skipped(f"{len(survey.refusals)} of {survey.attempts} opening requests failed: {survey.refusals[0]}")
    return passed(f"Both are served: {survey.modern.name}, and {survey.legacy.name}")


def _refusal(era: Era) -> str | None:
    refused = [reply for reply in era.refusals if not reply.inconclusive]
    return f"{len(refused)} of {era.attempts} clients of {era.name} were refused: {refused[0]}" if refused else None
