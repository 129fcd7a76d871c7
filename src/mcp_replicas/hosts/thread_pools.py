"""Ties the writes of a tool's threads to its call, and tells when that could not be done."""

import functools
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextvars import ContextVar
from typing import Any, TypeVar

from ..execution.attempt import Call, current_call

_T = TypeVar("_T")

# True for an operation that a thread asked for without any call, so that it may be part of any running call.
is_untracked: ContextVar[bool] = ContextVar("is_untracked", default=False)


async def as_untracked(operation: Coroutine[Any, Any, _T]) -> _T:
    is_untracked.set(True)
    return await operation


@functools.cache
def carry_calls_into_pools() -> None:
    """Unlike tasks, `ThreadPoolExecutor` and so `run_in_executor` do not pass context variables on. Pass the call."""
    plain_submit = ThreadPoolExecutor.submit

    def submit(pool: ThreadPoolExecutor, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Future[Any]:
        call = current_call.get()
        # A subclass may pickle what it is given, as InterpreterPoolExecutor does.
        if call is not None and type(pool) is ThreadPoolExecutor:
            function = functools.partial(_run_in, call, function)
        return plain_submit(pool, function, *args, **kwargs)

    ThreadPoolExecutor.submit = submit  # type: ignore[method-assign,assignment]


def _run_in(call: Call, function: Callable[..., _T], /, *args: Any, **kwargs: Any) -> _T:
    token = current_call.set(call)
    try:
        return function(*args, **kwargs)
    finally:
        current_call.reset(token)
