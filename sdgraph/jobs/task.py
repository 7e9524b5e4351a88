"""An accepted request, from the queue to its pictures."""

from __future__ import annotations

import time
from collections.abc import Hashable
from concurrent.futures import Future
from dataclasses import dataclass, field

from PIL import Image

from sdgraph.api.request import Item, Settings
from sdgraph.serve.model_store import Model


@dataclass(eq=False)
class Ticket:
    api: str
    model: Model
    settings: Settings
    items: tuple[Item, ...]
    key: Hashable  # tickets with equal keys may share a batch
    pictures: dict[int, Image.Image] = field(default_factory=dict)
    running: dict[int, float] = field(default_factory=dict)  # how far each picture in a batch has come
    step: tuple[int, int] = (0, 0)
    accepted: float = field(default_factory=time.monotonic)
    started: float | None = None
    cancelled: bool = False
    failed_on: set[int] = field(default_factory=set)  # worker numbers
    done: Future[None] = field(default_factory=Future)

    def __post_init__(self) -> None:
        self.done.set_running_or_notify_cancel()  # so that a waiter who gives up can't cancel the future itself

    @property
    def progress(self) -> float:
        return min((len(self.pictures) + sum(list(self.running.values()))) / len(self.items), 1.0)

    def finished(self) -> list[tuple[Item, Image.Image]]:
        """All the pictures in order, or those that were made before a cancellation."""
        return [(self.items[index], picture) for index, picture in sorted(self.pictures.items())]


Place = tuple[Ticket, int]  # one picture of a ticket
