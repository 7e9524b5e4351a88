"""Work that is done on another thread, while calls go on being answered."""

from __future__ import annotations

import atexit
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_one_at_a_time = threading.Lock()
_jobs: set[Job] = set()
_turns: defaultdict[str, queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = defaultdict(queue.SimpleQueue)


class _Abandoned(BaseException):
    """Not an Exception, so that no fallback takes it for a failure."""


class Job(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="sdgraph capture", daemon=True)
        self.outcome: Future[Any] = Future()
        self.is_abandoned = False
        self._work: Callable[[], Any] | None = work
        _jobs.add(self)
        self.start()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            with _one_at_a_time:
                stop_if_abandoned()
                self.outcome.set_result(work and work())
        except Exception as error:
            self.outcome.set_exception(error)
        except _Abandoned:
            pass
        finally:
            _jobs.discard(self)


def is_aside() -> bool:
    return isinstance(threading.current_thread(), Job)


def stop_if_abandoned() -> None:
    if getattr(threading.current_thread(), "is_abandoned", False):
        raise _Abandoned


def in_turn(kind: str, work: Callable[[], T]) -> T:
    """Have the next call on this kind of device do the work, under the device's lock.

    A lock alone would not do: while a graph is recorded, the caller's own code can't use the device freely.
    """
    if not is_aside():
        return work()
    done: Future[T] = Future()
    finished = threading.Event()
    done.add_done_callback(lambda _: finished.set())
    _turns[kind].put((work, done))
    while not finished.wait(0.05):
        if getattr(threading.current_thread(), "is_abandoned", False) and done.cancel():
            raise _Abandoned
    return done.result()


def serve_turns(kind: str) -> None:
    while _jobs and not _turns[kind].empty():
        work, done = _turns[kind].get()
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error if isinstance(error, Exception) else _Abandoned())
                if not isinstance(error, Exception):
                    raise


@atexit.register
def _finish() -> None:
    """A thread that is inside torch when the interpreter ends would abort the process."""
    jobs = list(_jobs)
    for job in jobs:
        job.is_abandoned = True
    for job in jobs:
        job.join()
