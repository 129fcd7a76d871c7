"""Perform the experiments and print each with its lesson."""

import subprocess
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import httpx2

from ...deploy.launcher import treat_sigterm_as_ctrl_c
from ..client.answers import CallError
from ..client.blocking_http import NotSent
from .experiments import EXPERIMENTS, Experiment, Observation


def main(experiments: Sequence[Experiment] = EXPERIMENTS) -> int:
    """Return 1 if any observation differs from what its lesson rests on."""
    treat_sigterm_as_ctrl_c()
    surprises = 0
    # They share nothing, and most of their time goes on starting and stopping servers.
    with ThreadPoolExecutor() as pool:
        futures = [pool.submit(experiment.perform) for experiment in experiments]
        for number, (experiment, future) in enumerate(zip(experiments, futures, strict=True), 1):
            print(f"{number}. {experiment.title}", flush=True)
            if not narrate(future):
                surprises += 1
            print(f"   Lesson: {experiment.lesson}\n", flush=True)
    print(f"{len(experiments) - surprises} of {len(experiments)} experiments went as described.")
    return 1 if surprises else 0


def narrate(future: Future[list[Observation]]) -> bool:
    """Prints an experiment's observations, and returns whether all were as expected."""
    try:
        observations = future.result()
    except (CallError, NotSent, OSError, httpx2.HTTPError, subprocess.TimeoutExpired) as error:
        print(f"   UNEXPECTED: {error}")
        return False
    for what, seen, expected in observations:
        surprise = "" if seen == expected else f"  UNEXPECTED: should be {show(expected)}"
        print(f"   {what}: {show(seen)}{surprise}")
    return all(seen == expected for _, seen, expected in observations)


def show(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(map(str, value)) if isinstance(value, list) else str(value)
