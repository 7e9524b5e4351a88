"""What happens during a call, as typed events on one channel. A worker sends them on to its supervisor."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from PIL import Image

from sdgraph.host.memory_plan import MemoryPlan

from .faults import Failure


class Event:
    pass


@dataclass(frozen=True)
class DeviceOpened(Event):
    device: str


@dataclass(frozen=True)
class StageEntered(Event):
    stage: str


@dataclass(frozen=True)
class PhaseEntered(Event):
    phase: str  # a key of Phases.seconds, or "" outside any phase


@dataclass(frozen=True)
class StepsDone(Event):
    done: int
    total: int


@dataclass(frozen=True)
class Previewed(Event):
    pictures: dict[int, Image.Image]  # by index in the request; at the latent's resolution


@dataclass(frozen=True)
class CaptureStarted(Event):
    stage: str
    shape: str
    backend: str
    next_backend: str  # the one to fall back to


@dataclass(frozen=True)
class CaptureEnded(Event):
    pass


@dataclass(frozen=True)
class BuildStarted(Event):
    """A backend is about to build this graph. If the process dies before BuildEnded, the graph is bisected."""

    stage: str
    shape: str
    device: str
    backend: str
    path: str  # of a block in its stage; "" for a whole stage
    must_be_exact: bool  # the build may not use int16 products
    graph: list[Any]  # as JSON data


@dataclass(frozen=True)
class BuildEnded(Event):
    pass


@dataclass(frozen=True)
class TrialStarted(Event):
    """A bisection is about to build and run a part of a graph."""

    operators: int


@dataclass(frozen=True)
class TrialEnded(Event):
    failure: Failure | None


@dataclass(frozen=True)
class BuildingInBackground(Event):
    """A call runs eagerly, since its program is being built in the background."""


@dataclass(frozen=True)
class FellBack(Event):
    entry: dict[str, str]


@dataclass(frozen=True)
class PlanChanged(Event):
    plan: MemoryPlan


Listener = Callable[[Event], None]
Progress = Callable[[int, int], None]  # a caller's callback, which gets the steps done and their total


class Events:
    """Sends each event to every listener.

    An exception in a listener propagates, and ends the call that sent the event.
    """

    def __init__(self) -> None:
        self._listeners: list[Listener] = []

    def send(self, event: Event) -> None:
        for listener in tuple(self._listeners):
            listener(event)

    def add(self, listener: Listener) -> None:
        self._listeners.append(listener)

    @contextmanager
    def listening(self, listener: Listener) -> Iterator[None]:
        self.add(listener)
        try:
            yield
        finally:
            self._listeners.remove(listener)


def following_steps(progress: Progress | None) -> Listener:
    def listen(event: Event) -> None:
        if progress and isinstance(event, StepsDone):
            progress(event.done, event.total)

    return listen
