"""The bounded queue. It holds single pictures, so that requests can share a batch and spread over workers."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Collection

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.serve.errors import Refusal

from .task import Place, Ticket


class WaitingRoom:
    def __init__(
        self,
        limit: int,
        workers: int,
        batch_sizes: Callable[[Ticket], Collection[int]],
        on_end: Callable[[Ticket, bool], None],
    ) -> None:
        self._on_end = on_end
        self._limit, self._workers, self._batch_sizes = limit, set(range(workers)), batch_sizes
        self._places: list[Place] = []
        self._open: list[Ticket] = []
        self._changed = threading.Condition()
        self._closed: Exception | None = None

    def tickets(self) -> list[Ticket]:
        """Those that aren't finished, oldest first."""
        with self._changed:
            return list(self._open)

    def waiting(self) -> int:
        return sum(ticket.started is None for ticket in self.tickets())

    def add(self, ticket: Ticket) -> None:
        with self._changed:
            if self._closed:
                raise Refusal(str(self._closed), status=503)
            if self.waiting() >= self._limit:
                raise Refusal(f"{self._limit} requests are waiting already; try again shortly", status=429)
            self._open.append(ticket)
            self._places += [(ticket, index) for index in range(len(ticket.items))]
            self._changed.notify_all()

    def take(self, worker: int) -> tuple[list[Place], int] | None:
        """Wait for the oldest picture and those that can join it. Returns them and their batch size."""
        with self._changed:
            while not (eligible := [place for place in self._places if worker not in place[0].failed_on]):
                if self._closed:
                    return None
                self._changed.wait()
            first = eligible[0][0]
            alike, sizes = [place for place in eligible if place[0].key == first.key], self._batch_sizes(first)
            # Padding costs as much as a picture, so it is used only below the smallest warmed size.
            size = max((size for size in sizes if size <= len(alike)), default=min(sizes))
            for ticket, index in (batch := alike[:size]):
                self._places.remove((ticket, index))
                ticket.started, ticket.running[index] = ticket.started or time.monotonic(), 0.0
            return batch, size

    def deliver(self, batch: list[Place], pictures: list[Image.Image]) -> None:
        with self._changed:
            for (ticket, index), picture in zip(batch, pictures, strict=True):
                if ticket in self._open:
                    del ticket.running[index]
                    ticket.pictures[index] = picture
                    if len(ticket.pictures) == len(ticket.items):
                        self._end(ticket)

    def hand_back(self, batch: list[Place], worker: int, error: Exception) -> None:
        """A failed batch is taken apart, so that one bad request fails alone; then other workers get their turn."""
        with self._changed:
            tickets = {ticket for ticket, _ in batch}
            returned = [place for place in batch if place[0] in self._open]
            self._places[:0] = returned
            for ticket, index in returned:
                del ticket.running[index]
            for ticket in tickets:
                if len(tickets) > 1:
                    ticket.key = object()
                    continue
                ticket.failed_on.add(worker)
                if isinstance(error, InputError) or ticket.failed_on >= self._workers:
                    self._end(ticket, error)
            self._changed.notify_all()

    def cancel(self, ticket: Ticket) -> None:
        with self._changed:
            if ticket in self._open:
                ticket.cancelled = True
                self._end(ticket)

    def retire(self, worker: int, error: Exception) -> bool:
        """Returns whether any worker is left."""
        with self._changed:
            self._workers.discard(worker)
            for ticket in [ticket for ticket in self._open if ticket.failed_on >= self._workers]:
                self._end(ticket, error)
            return bool(self._workers)

    def close(self, error: Exception) -> None:
        with self._changed:
            self._closed = self._closed or error
            for ticket in list(self._open):
                self._end(ticket, error)
            self._changed.notify_all()

    def _end(self, ticket: Ticket, error: Exception | None = None) -> None:
        if ticket in self._open:
            self._open.remove(ticket)
            self._places = [place for place in self._places if place[0] is not ticket]
            self._on_end(ticket, error is not None)
            ticket.done.set_exception(error) if error else ticket.done.set_result(None)
