"""Threads that capture graphs while calls go on being answered."""

import atexit
import os
import queue
import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")
Turns = queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]  # work that waits for its turn on a device

_one_capture_at_a_time = threading.Lock()


class Abandoned(BaseException):
    """A background capture was stopped. It is no Exception, so that no fallback takes it for a failure."""


class CaptureThread(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="sdgraph capture", daemon=True)
        self.outcome: Future[Any] = Future()  # cancelled if the capture is abandoned
        self.is_abandoned = False
        self._work = [work]  # `run` takes it out, so that a finished thread holds no tensors
        self.start()

    @property
    def has_failed(self) -> bool:
        """Whether it has ended without a result, by an error or by being abandoned."""
        return self.outcome.done() and (self.outcome.cancelled() or self.outcome.exception() is not None)

    def run(self) -> None:
        work = self._work.pop()
        try:
            with _one_capture_at_a_time:
                stop_if_abandoned()
                self.outcome.set_result(work())
        except Exception as error:
            self.outcome.set_exception(error)
        except Abandoned:
            self.outcome.cancel()


def is_background_thread() -> bool:
    return isinstance(threading.current_thread(), CaptureThread)


def stop_if_abandoned() -> None:
    if getattr(threading.current_thread(), "is_abandoned", False):
        raise Abandoned


def run_in_foreground(turns: Turns, work: Callable[[], T]) -> T:
    """On a capture thread, queue `work` and block until a caller's thread runs it. On any other thread, run it now.

    A lock would not be enough: while a device graph is recorded, the caller's own code must not use the device either.
    """
    if not is_background_thread():
        return work()
    done: Future[T] = Future()
    finished = threading.Event()
    done.add_done_callback(lambda _: finished.set())
    turns.put((work, done))
    while not finished.wait(0.05):
        if getattr(threading.current_thread(), "is_abandoned", False) and done.cancel():
            raise Abandoned
    return done.result()


def serve_turns(turns: Turns) -> None:
    """Run the work that capture threads have queued. Every call to a wrapped module begins with this."""
    while not turns.empty():
        work, done = turns.get()
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error if isinstance(error, Exception) else Abandoned())
                if not isinstance(error, Exception):  # Ctrl-C
                    raise


def _stop_all_threads() -> None:
    """Abandon the background captures and wait for their threads. Each capture starts again at a later call.

    A thread that is inside torch when the interpreter ends would abort the process. At a fork, it would leave its
    locks held for ever in the child.
    """
    threads = [] if is_background_thread() else [t for t in threading.enumerate() if isinstance(t, CaptureThread)]
    for thread in threads:
        thread.is_abandoned = True
    for thread in threads:
        thread.join()


atexit.register(_stop_all_threads)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_all_threads)
