"""Finds out whether a user's code reads or changes anything that a snapshot of the module can't see.

A replay would freeze the time, a file's contents or the state of an object that is written in C, and it would leave
out a `print`. So the module's first call runs under a profiling hook, which sees every call of a C function.
"""

import datetime
import gc
import io
import logging
import os
import sys
from collections.abc import Callable, Container
from types import FrameType
from typing import Any

from . import libraries

_CLOCKS = ("time", "monotonic", "perf_counter", "process_time", "thread_time", "clock_gettime", "localtime", "gmtime")
_FILE_QUERIES = ("stat", "lstat", "access", "listdir", "scandir")
_FUNCTIONS = {
    "time": {*_CLOCKS, *(f"{clock}_ns" for clock in _CLOCKS), "strftime", "ctime", "asctime"},
    "builtins": {"print", "input"},
    "numpy": {"fromfile"},
    **dict.fromkeys(("io", "_io"), {"open"}),
    os.name: {"open", "read", "write", "urandom", "putenv", "unsetenv", *_FILE_QUERIES},
}
_STATEFUL_TYPES = ("socket", "safe_open", "SystemRandom")
_READS_VARIABLE, _WRITES_LOG = type(os.environ).__getitem__.__code__, logging.Logger.handle.__code__
# A call through these packages counts as the user's own call.
_PASSED_THROUGH = {*sys.stdlib_module_names, "numpy", "psutil"} - {"importlib", "warnings", "linecache"}


class OutsideWorld:
    """Observes one call of a module, and notes the first thing that a replay could not repeat."""

    def __init__(self, native_objects: Container[int]) -> None:
        """`native_objects` has the ids of objects whose state is kept in C, where the snapshot can't read it."""
        self._native_objects = native_objects
        self.finding: str | None = None  # it completes the sentence "the call ..."
        self.environment: dict[str, str | None] = {}  # variables can be watched, so reading one is no finding

    def observe(self, call: Callable[[], Any]) -> Any:
        """Run the call, and return its result."""
        profiler: Any = sys.getprofile()
        self._profiler, was_collecting = profiler, gc.isenabled()
        if not (profiler is None or callable(profiler) or hasattr(profiler, "enable")):
            self.finding = "runs under a profiler, so sdgraph can't see what else it does"
            return call()  # that profiler is written in C, and Python couldn't put it back
        try:
            gc.disable()  # an unrelated finalizer, such as a temporary file's, would pass for the call's doing
            sys.setprofile(self._observe)
            return call()
        finally:
            try:
                sys.setprofile(profiler if callable(profiler) else None)
            finally:
                gc.enable() if was_collecting else None
            getattr(profiler, "enable", bool)()  # cProfile

    def _observe(self, frame: FrameType, event: str, function: Any) -> None:
        if event == "c_call" and self._is_unrepeatable(function):
            self._note(frame, function.__qualname__)
        elif event == "call" and frame.f_code is _WRITES_LOG:
            self._note(frame, "")
        elif event == "call" and frame.f_code is _READS_VARIABLE and _users_call(frame, "") is not None:
            name = frame.f_locals["key"]
            self.environment[name] = os.environ.get(name)
        if callable(self._profiler):
            self._profiler(frame, event, function)

    def _is_unrepeatable(self, function: Any) -> bool:
        owner, name = getattr(function, "__self__", None), function.__name__
        if isinstance(owner, type):
            return issubclass(owner, datetime.date) and name in ("now", "utcnow", "today")
        if id(owner) in self._native_objects or type(owner).__name__ in _STATEFUL_TYPES:
            return True
        if issubclass(type(owner), io.IOBase):
            return not isinstance(owner, (io.StringIO, io.BytesIO))
        return name in _FUNCTIONS.get(str(function.__module__).partition(".")[0], ())

    def _note(self, frame: FrameType, name: str) -> None:
        if self.finding is None and (called := _users_call(frame, name)):
            self.finding = f"uses {called}(), which a replay can't repeat"


def _users_call(frame: FrameType | None, name: str) -> str | None:
    """Name the function that the user's code called to get to this frame. Return None if a library made the call."""
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] not in _PASSED_THROUGH and module != "torch.serialization":
            return None if libraries.is_known_package(module.partition(".")[0]) else name
        name, frame = f"{module}.{frame.f_code.co_name}", frame.f_back
    return None
