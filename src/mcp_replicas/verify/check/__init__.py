"""Examine any MCP deployment, over plain HTTP, for the faults of scaling out."""

import asyncio
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .examine import examine
from .redaction import Redactor
from .report import Report
from .target import Target
from .verdict import CannotExamine

__all__ = ["run"]


def run(
    url: str,
    *,
    tool: str | None = None,
    arguments: Mapping[str, Any] | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: Path | None = None,
    as_json: bool = False,
) -> int:
    """Print a report on the deployment at `url`. Return 0 for no findings, 1 for findings, 2 if it was not examined.

    No tool is called unless `tool` names one, and that one is called many times.
    """
    report = Report()
    try:
        target = Target.parse(url, headers or {}, ca_file)
        report = Report(target.public_url, Redactor(target.secrets))
        report.verdicts, report.replicas = asyncio.run(examine(target, tool, arguments or {}))
    except CannotExamine as error:
        report.error = str(error)
    if as_json:
        print(report.as_json())
    else:
        print(report.as_text(), file=sys.stderr if report.error else sys.stdout)
    return report.exit_code
