"""Work that is done on another thread, while calls go on being answered."""

from __future__ import annotations

import atexit
import os
import queue
import threading
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import Future
from typing import Any, TypeVar

T = TypeVar("T")

_one_at_a_time = threading.Lock()
_turns: defaultdict[str, queue.SimpleQueue[tuple[Callable[[], Any], Future[Any]]]] = defaultdict(queue.SimpleQueue)


class Abandoned(BaseException):
    """A job was stopped before its end. It is no Exception, so that no fallback takes it for a failure."""


class Job(threading.Thread):
    def __init__(self, work: Callable[[], Any]) -> None:
        super().__init__(name="sdgraph capture", daemon=True)
        self.outcome: Future[Any] = Future()  # cancelled if the job is abandoned
        self.is_abandoned = False
        self._work: Callable[[], Any] | None = work
        self.start()

    def run(self) -> None:
        work, self._work = self._work, None
        try:
            with _one_at_a_time:
                stop_if_abandoned()
                self.outcome.set_result(work and work())
        except Exception as error:
            self.outcome.set_exception(error)
        except Abandoned:
            pass
        finally:
            self.outcome.cancel()  # it does nothing to a finished future


def is_aside() -> bool:
    return isinstance(threading.current_thread(), Job)


def stop_if_abandoned() -> None:
    if getattr(threading.current_thread(), "is_abandoned", False):
        raise Abandoned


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
            raise Abandoned
    return done.result()


def serve_turns(kind: str) -> None:
    while not _turns[kind].empty():
        work, done = _turns[kind].get()
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except BaseException as error:
                done.set_exception(error if isinstance(error, Exception) else Abandoned())
                if not isinstance(error, Exception):
                    raise


def _stop_all_jobs() -> None:
    """Abandon the jobs and wait for their threads. Their captures start again at a later call.

    A thread that is inside torch when the interpreter ends would abort the process. At a fork, it would leave its
    locks held for ever in the child.
    """
    jobs = [thread for thread in threading.enumerate() if isinstance(thread, Job)] if not is_aside() else []
    for job in jobs:
        job.is_abandoned = True
    for job in jobs:
        job.join()


atexit.register(_stop_all_jobs)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_stop_all_jobs)
