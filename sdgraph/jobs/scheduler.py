"""The queue of a run or a server. It holds single pictures, so that tasks can share a batch and spread over workers."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from PIL import Image

from sdgraph._errors import CaptureError, InputError
from sdgraph.api.request import Item, Settings

log = logging.getLogger("sdgraph")


class Task:
    """Pictures that were requested together, from the time they are queued until all are delivered."""

    def __init__(self, settings: Settings, items: tuple[Item, ...], batch_sizes: Sequence[int], key: Hashable) -> None:
        """Tasks with equal keys may share a batch. A task whose key is None shares with no other."""
        self.settings, self.items, self.batch_sizes = settings, items, batch_sizes
        self.key = object() if key is None else key
        self.pictures: dict[int, Image.Image] = {}
        self.running: dict[int, float] = {}  # the progress, from 0 to 1, of each picture that is being drawn
        self.step = (0, 0)
        self.accepted = time.monotonic()
        self.started: float | None = None
        self.cancelled = False
        self.failed_on: set[int] = set()  # worker numbers
        self.done: Future[None] = Future()
        self.done.set_running_or_notify_cancel()  # so that a waiter who gives up can't cancel the future itself

    @property
    def progress(self) -> float:
        return min((len(self.pictures) + sum(list(self.running.values()))) / len(self.items), 1.0)

    def finished(self) -> list[tuple[Item, Image.Image]]:
        """All the pictures in order, or those that were made before a cancellation."""
        return [(self.items[index], picture) for index, picture in sorted(self.pictures.items())]


T = TypeVar("T", bound=Task)


@dataclass(frozen=True)
class Batch(Generic[T]):
    slots: list[tuple[T, int]]  # for each picture, its task and its index in that task
    size: int  # with padding

    def show_progress(self, done: int, total: int) -> None:
        for task, index in self.slots:
            task.step = (done, total)
            task.running[index] = done / (total + 1)  # VAE decoding counts as one more step


class Scheduler(Generic[T]):
    def __init__(self, workers: int, on_end: Callable[[T, bool], None]) -> None:
        """`on_end` is called with each task that ends, and whether it failed."""
        self.closed: Exception | None = None
        self._workers, self._on_end = set(range(workers)), on_end
        self._waiting_slots: list[tuple[T, int]] = []
        self._unfinished: list[T] = []
        self._changed = threading.Condition()

    def tasks(self) -> list[T]:
        """Return the unfinished tasks, oldest first."""
        with self._changed:
            return list(self._unfinished)

    def waiting(self) -> int:
        return sum(task.started is None for task in self.tasks())

    def add(self, task: T) -> None:
        with self._changed:
            self._unfinished.append(task)
            self._waiting_slots += [(task, index) for index in range(len(task.items))]
            if self.closed:
                self._end(task, self.closed)
            self._changed.notify_all()

    def take(self, worker: int) -> Batch[T] | None:
        """Wait for the next queued picture, and batch it with compatible ones. Return None once the queue is closed."""
        with self._changed:
            while not (eligible := [slot for slot in self._waiting_slots if worker not in slot[0].failed_on]):
                if self.closed:
                    return None
                self._changed.wait()
            first = eligible[0][0]
            compatible = [slot for slot in eligible if slot[0].key == first.key]
            # A padding slot costs as much as a picture, so pad only if even the smallest batch size can't be filled.
            size = max((size for size in first.batch_sizes if size <= len(compatible)), default=min(first.batch_sizes))
            for task, index in compatible[:size]:
                self._waiting_slots.remove((task, index))
                task.started = task.started or time.monotonic()
                task.running[index], task.step = 0.0, (0, 0)
            self._move_to_back({task for task, _ in compatible[:size]})
            return Batch(compatible[:size], size)

    def _move_to_back(self, served: set[T]) -> None:
        """Move these tasks' waiting pictures to the end of the queue, so that tasks are served round-robin."""
        self._waiting_slots.sort(key=lambda slot: slot[0] in served)

    def deliver(self, batch: Batch[T], pictures: list[Image.Image]) -> None:
        with self._changed:
            for (task, index), picture in zip(batch.slots, pictures, strict=True):
                if task in self._unfinished:
                    del task.running[index]
                    task.pictures[index] = picture
                    if len(task.pictures) == len(task.items):
                        self._end(task)
            # Again, to go behind the tasks that arrived meanwhile.
            self._move_to_back({task for task, _ in batch.slots})

    def hand_back(self, batch: Batch[T], worker: int, error: Exception) -> None:
        """Requeue a failed batch.

        If it mixed several tasks, each is retried alone, so that a bad request doesn't fail the others. A single task
        is retried on the other workers, unless its input was at fault.
        """
        with self._changed:
            tasks = {task for task, _ in batch.slots}
            returned = [slot for slot in batch.slots if slot[0] in self._unfinished]
            self._waiting_slots[:0] = returned
            for task, index in returned:
                del task.running[index]
            for task in tasks:
                if len(tasks) > 1:
                    task.key = object()
                    continue
                task.failed_on.add(worker)
                if isinstance(error, InputError) or task.failed_on >= self._workers:
                    self._end(task, error)
            self._changed.notify_all()

    def cancel(self, task: T) -> None:
        with self._changed:
            if task in self._unfinished:
                task.cancelled = True
                self._end(task)

    def retire(self, worker: int, device: str, error: Exception) -> None:
        """Remove a failed worker. Close the queue if it was the last one, or if its error would hit the others too."""
        with self._changed:
            self._workers.discard(worker)
            if self.closed or isinstance(error, (InputError, CaptureError)) or not self._workers:
                return self.close(error)
            log.warning("%s has failed, and the other workers take over: %s", device, error)
            for task in [task for task in self._unfinished if task.failed_on >= self._workers]:
                self._end(task, error)

    def close(self, error: Exception) -> None:
        with self._changed:
            self.closed = self.closed or error
            for task in list(self._unfinished):
                self._end(task, error)
            self._changed.notify_all()

    def _end(self, task: T, error: Exception | None = None) -> None:
        if task in self._unfinished:
            self._unfinished.remove(task)
            self._waiting_slots = [slot for slot in self._waiting_slots if slot[0] is not task]
            self._on_end(task, error is not None)
            task.done.set_exception(error) if error else task.done.set_result(None)
