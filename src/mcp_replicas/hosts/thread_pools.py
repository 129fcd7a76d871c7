"""Ties the writes of a tool's threads to its call."""

import functools
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, TypeVar

from ..execution.attempt import Attempt, current_attempt

_T = TypeVar("_T")


@functools.cache
def carry_attempts_into_pools() -> None:
    """Unlike tasks, `ThreadPoolExecutor` and so `run_in_executor` do not pass context variables on. Pass ours."""
    plain_submit = ThreadPoolExecutor.submit

    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        attempt = current_attempt.get()
        # A subclass may pickle what it is given, as InterpreterPoolExecutor does.
        if attempt is not None and type(pool) is ThreadPoolExecutor:
            function = functools.partial(_run_in, attempt, function)
        return plain_submit(pool, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]


def _run_in(attempt: Attempt, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    token = current_attempt.set(attempt)
    try:
        return function(*args, **kwargs)
    finally:
        current_attempt.reset(token)
