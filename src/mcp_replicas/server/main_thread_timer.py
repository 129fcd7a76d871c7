"""A timer that expires even while the GIL is held, and needs no signal handler."""

import ctypes
import inspect
import sys
import time
from collections.abc import Callable
from types import FrameType

_SIGEV_THREAD = 2

_libc = ctypes.PyDLL(None)


class _Sigevent(ctypes.Structure):
    """This is Linux's `struct sigevent`. The padding is zeros."""

    _fields_ = (
        ("value", ctypes.c_void_p),
        ("signal", ctypes.c_int),
        ("notify", ctypes.c_int),
        ("function", ctypes.c_void_p),
        ("padding", ctypes.c_char * 64),
    )


class MainThreadTimer:
    """When this expires, the main thread calls `on_expiry` before its next line of Python, with that line's frame.

    A thread of libc's queues that call with `Py_AddPendingCall`, which needs no GIL and interrupts no system call.
    The timer works only on Linux. It lasts as long as the process, and its owner must stop it before the exit.
    """

    def __init__(self, on_expiry: Callable[[FrameType | None], None]) -> None:
        @ctypes.CFUNCTYPE(ctypes.c_int)  # type: ignore[untyped-decorator]
        def callback() -> int:
            on_expiry(getattr(inspect.currentframe(), "f_back", None))
            return 0

        ctypes.pythonapi.Py_IncRef(ctypes.py_object(callback))  # a queued call cannot be taken back
        value, function = (
            ctypes.cast(each, ctypes.c_void_p) for each in (callback, ctypes.pythonapi.Py_AddPendingCall)
        )
        event, self._id = _Sigevent(value, 0, _SIGEV_THREAD, function), ctypes.c_void_p()
        self._exists = sys.platform == "linux" and not _libc.timer_create(
            time.CLOCK_MONOTONIC, ctypes.byref(event), ctypes.byref(self._id)
        )

    def set(self, seconds: float) -> None:
        """Starts it anew, or with 0 stops it."""
        if self._exists:
            _libc.timer_settime(self._id, 0, (ctypes.c_long * 4)(0, 0, int(seconds), int(seconds % 1 * 1e9)), None)
