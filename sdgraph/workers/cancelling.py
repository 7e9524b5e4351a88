"""Stops a worker's render in the middle of a step, between two layers of a network.

Checking a flag in every layer would slow all renders. Instead, a cancellation sends the main thread a signal, whose
handler installs a profile function. Python calls that function at each later function call. It raises only when a
network is about to run a layer, so the runtime's own bookkeeping is never cut short, and its graphs stay usable.
"""

from __future__ import annotations

import _thread
import contextlib
import signal
import sys
from collections.abc import Iterator
from types import FrameType
from typing import Any


class Cancelled(BaseException):
    """Not an Exception, so that no fallback or rescue takes it for a failure."""


class Canceller:
    """Create it on the main thread, which must be the one that renders."""

    def __init__(self) -> None:
        self._running_call: int | None = None
        self._cancelled_call = -1
        signal.signal(signal.SIGINT, lambda *_: sys.setprofile(self._before_call))

    @contextlib.contextmanager
    def watching(self, number: int | None) -> Iterator[None]:
        """Inside this, `cancel(number)` raises Cancelled. With None, nothing does."""
        self._running_call = number
        try:
            yield
        finally:
            self._running_call = None

    def cancel(self, number: int) -> None:
        """Stop the render with this call number. Any thread may call this."""
        self._cancelled_call = number
        _thread.interrupt_main()

    def raise_if_cancelled(self) -> None:
        if self._cancelled_call == self._running_call:
            raise Cancelled

    def _before_call(self, frame: FrameType, event: str, _: Any) -> None:
        if self._cancelled_call != self._running_call:
            sys.setprofile(None)
        elif event == "call" and _starts_a_layer(frame):
            raise Cancelled  # Python then removes the profile function


def _starts_a_layer(frame: FrameType) -> bool:
    """Whether the frame is a module's `forward`, or an operator that an FX graph's `forward` has called."""
    name, caller = frame.f_code.co_name, frame.f_back and frame.f_back.f_code
    return name == "forward" or (name == "__call__" and caller is not None and caller.co_name == "forward")
