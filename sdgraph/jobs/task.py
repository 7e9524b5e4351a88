"""Pictures that were asked for together, from the queue to their delivery."""

from __future__ import annotations

import time
from collections.abc import Hashable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass
from typing import Generic, TypeVar

from PIL import Image

from sdgraph.api.request import Item, Settings


class Task:
    def __init__(self, settings: Settings, items: tuple[Item, ...], batch_sizes: Sequence[int], key: Hashable) -> None:
        """Tasks with equal keys may share a batch, unless that is None."""
        self.settings, self.items, self.batch_sizes = settings, items, batch_sizes
        self.key = object() if key is None else key
        self.pictures: dict[int, Image.Image] = {}
        self.running: dict[int, float] = {}  # how far each picture in a batch has come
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
    places: list[tuple[T, int]]  # each is one picture of a task
    size: int  # with padding

    def show_progress(self, done: int, total: int) -> None:
        for task, index in self.places:
            task.step = (done, total)
            task.running[index] = done / (total + 1)  # the decoder is the last part
