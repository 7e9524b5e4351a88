"""The queue of a run or a server. It holds single pictures, so that tasks can share a batch and spread over workers."""

from __future__ import annotations

import logging
import threading
import time
from collections.abc import Callable
from typing import Generic

from PIL import Image

from sdgraph._errors import CaptureError, InputError

from .task import Batch, T

log = logging.getLogger("sdgraph")


class Scheduler(Generic[T]):
    def __init__(self, workers: int, on_end: Callable[[T, bool], None]) -> None:
        """`on_end` is told each task that ends, and whether it failed."""
        self.closed: Exception | None = None
        self._workers, self._on_end = set(range(workers)), on_end
        self._places: list[tuple[T, int]] = []
        self._open: list[T] = []
        self._changed = threading.Condition()

    def tasks(self) -> list[T]:
        """Those that aren't finished, oldest first."""
        with self._changed:
            return list(self._open)

    def waiting(self) -> int:
        return sum(task.started is None for task in self.tasks())

    def add(self, task: T) -> None:
        with self._changed:
            self._open.append(task)
            self._places += [(task, index) for index in range(len(task.items))]
            if self.closed:
                self._end(task, self.closed)
            self._changed.notify_all()

    def take(self, worker: int) -> Batch[T] | None:
        """Wait for the picture whose turn it is, and those that can join it. Returns None once the queue is closed."""
        with self._changed:
            while not (eligible := [place for place in self._places if worker not in place[0].failed_on]):
                if self.closed:
                    return None
                self._changed.wait()
            first = eligible[0][0]
            alike = [place for place in eligible if place[0].key == first.key]
            # Padding costs as much as a picture, so it is used only below the smallest size.
            size = max((size for size in first.batch_sizes if size <= len(alike)), default=min(first.batch_sizes))
            for task, index in alike[:size]:
                self._places.remove((task, index))
                task.started = task.started or time.monotonic()
                task.running[index], task.step = 0.0, (0, 0)
            self._send_back({task for task, _ in alike[:size]})
            return Batch(alike[:size], size)

    def _send_back(self, served: set[T]) -> None:
        """Tasks take turns."""
        self._places.sort(key=lambda place: place[0] in served)

    def deliver(self, batch: Batch[T], pictures: list[Image.Image]) -> None:
        with self._changed:
            for (task, index), picture in zip(batch.places, pictures, strict=True):
                if task in self._open:
                    del task.running[index]
                    task.pictures[index] = picture
                    if len(task.pictures) == len(task.items):
                        self._end(task)
            self._send_back({task for task, _ in batch.places})  # also behind those that came meanwhile

    def hand_back(self, batch: Batch[T], worker: int, error: Exception) -> None:
        """A failed batch is taken apart, so that one bad request fails alone; then other workers get their turn."""
        with self._changed:
            tasks = {task for task, _ in batch.places}
            returned = [place for place in batch.places if place[0] in self._open]
            self._places[:0] = returned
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
            if task in self._open:
                task.cancelled = True
                self._end(task)

    def retire(self, worker: int, device: str, error: Exception) -> None:
        """Go on without this worker; or close, if the others would fail too or there are none."""
        with self._changed:
            self._workers.discard(worker)
            if self.closed or isinstance(error, (InputError, CaptureError)) or not self._workers:
                return self.close(error)
            log.warning("%s is out, and the other workers take over: %s", device, error)
            for task in [task for task in self._open if task.failed_on >= self._workers]:
                self._end(task, error)

    def close(self, error: Exception) -> None:
        with self._changed:
            self.closed = self.closed or error
            for task in list(self._open):
                self._end(task, error)
            self._changed.notify_all()

    def _end(self, task: T, error: Exception | None = None) -> None:
        if task in self._open:
            self._open.remove(task)
            self._places = [place for place in self._places if place[0] is not task]
            self._on_end(task, error is not None)
            task.done.set_exception(error) if error else task.done.set_result(None)
