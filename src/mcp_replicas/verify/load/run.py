"""A whole load test: progress, verdict and reports."""

import sys
import tempfile
import time
from contextlib import suppress
from math import isfinite
from pathlib import Path

from ...errors import SetupError
from ..client.target import public_url
from ..reports.report import write_report
from ..reports.result import describe, judge
from .load import Load, generate_load
from .plan import Plan

__all__ = ["Plan", "run"]


def run(plan: Plan) -> int:
    """Return 0 if every rule held and 1 if not. Ctrl-C ends the load early, and what ran is still judged."""
    if not (isfinite(plan.duration) and plan.duration > 0):
        raise SetupError("The duration must be a positive number of seconds.")
    require_writable(plan.out)
    with generate_load(plan) as load, suppress(KeyboardInterrupt):
        print(f"Loading {public_url(plan.url)} with {plan.users} users for {plan.duration:g} s", flush=True)
        if load.web_url:
            print(f"Locust's web UI is at {load.web_url}. Its Stop button, or Ctrl-C, ends the run early.", flush=True)
        show_progress(load, plan.duration)
    result = judge(plan, load.history)
    page, data = write_report([result], plan.out)
    print(f"\n{describe(result)}\nReport: {page} (and {data.suffix})", flush=True)
    return 0 if result.verdict.passed else 1


def require_writable(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise SetupError(f"Cannot write reports to {folder}: {error.strerror}.") from None


def show_progress(load: Load, duration: float) -> None:
    """Rewrite one line on a terminal; elsewhere print a line now and then."""
    live = sys.stdout.isatty()
    every = 0.5 if live else max(2.0, duration / 20)
    start = shown_at = time.monotonic()
    seen = errors = 0
    try:
        while load.is_flowing() and (left := start + duration - time.monotonic()) > 0:
            time.sleep(min(0.1, left))
            if (now := time.monotonic()) - shown_at >= every:
                new = load.calls_so_far()[seen:]
                seen += len(new)
                errors += sum(call.outcome != "ok" for call in new)
                rate = len(new) / (now - shown_at)
                line = f"{now - start:5.0f} s {seen:>11,} calls {rate:>8,.0f} a second {errors:>7,} errors"
                print(f"\r{line}" if live else line, end="" if live else "\n", flush=True)
                shown_at = now
    finally:
        if live:
            print()
