"""The server without its HTTP: admits requests, and keeps a thread feeding each worker."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

from sdgraph._errors import CaptureError, InputError, SdgraphError
from sdgraph.api.prompt_syntax import weighted_text
from sdgraph.api.request import Item, Request, Settings
from sdgraph.jobs.scheduler import WaitingRoom
from sdgraph.jobs.task import Ticket
from sdgraph.workers.placement import Card
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError

from .errors import Refusal
from .limits import Limits
from .metrics import Metrics
from .model_store import Model, Shelf
from .model_worker import Lane

log = logging.getLogger("sdgraph")


def chosen_seed(seed: int | None) -> int:
    return secrets.randbelow(2**32) if seed is None or seed == -1 else seed


class Service:
    def __init__(
        self,
        shelf: Shelf,
        cards: Sequence[Card],
        supervision: Supervision,
        shapes: list[tuple[int, int, int]],
        limits: Limits,
    ) -> None:
        self.shelf, self.limits, self._shapes = shelf, limits, shapes
        for width, height, batch in shapes:
            self.check_size(width, height)
            request = Request((Item(None, 0),), Settings(width=width, height=height), batch)
            if batch < 1:
                raise InputError("a batch size must be at least 1")
            if shelf.first.info:
                request.resolved(shelf.first.info)
        self._lanes = [Lane(card, shelf.first, supervision) for card in cards]
        self.metrics = Metrics(self.status)
        self.room = WaitingRoom(limits.queue, len(cards), self._batch_sizes, self.metrics.ended)
        self.failure: Exception | None = None
        self._closed = False

    def start(self, on_failure: Callable[[], None]) -> None:
        """`on_failure` is called if the server can't work at all; `failure` then says why."""
        for number in range(len(self._lanes)):
            threading.Thread(target=self._work, args=(number, on_failure), daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self.room.close(SdgraphError("the server is stopping"))
        for lane in self._lanes:
            lane.close()

    def status(self) -> dict[str, Any]:
        states = {lane.state for lane in self._lanes}
        return {
            "format": 1,
            "status": "ready" if states - {"out"} == {"ready"} and not self.failure else "starting",
            "model": self.shelf.current.path.stem,
            "waiting": self.room.waiting(),
            "workers": [lane.report() for lane in self._lanes],
        }

    def check_size(self, width: int | None, height: int | None) -> None:
        for field, side in (("width", width), ("height", height)):
            _check_limit(field, side, self.limits.side, "--max_side")

    def submit(self, api: str, model: Model, settings: Settings, first: Item, count: int) -> Ticket:
        """Queue `count` pictures, whose seeds count up from the first's."""
        _check_limit("steps", settings.steps, self.limits.steps, "--max_steps")
        _check_limit("the number of pictures", count, self.limits.images, "--max_images")
        settings = settings.resolved(model.info) if model.info else settings
        self.check_size(settings.width, settings.height)
        try:
            f"{first.prompt}{first.negative_prompt}".encode()
        except UnicodeEncodeError:
            raise Refusal("a prompt holds half of a surrogate pair, which is not text", "prompt") from None
        loras: object = ()
        if settings.prompt_syntax == "a1111":
            loras = self.shelf.loras_in(first.prompt or "")
            weighted_text(first.prompt or "")
            weighted_text(first.negative_prompt)
        items = tuple(Item(first.prompt, first.seed + i, first.negative_prompt, first.scale) for i in range(count))
        key = (model, settings, loras) if settings.init_image is None else object()
        ticket = Ticket(api, model, settings, items, key)
        try:
            self.room.add(ticket)
        except Refusal:
            self.metrics.requests.labels(api, "rejected").inc()
            raise
        return ticket

    def _batch_sizes(self, ticket: Ticket) -> list[int]:
        settings = ticket.settings
        warmed = [batch for *size, batch in self._shapes if size == [settings.width, settings.height]]
        return warmed if warmed and settings.mask is None else [1]  # inpainting has graphs of its own

    def _work(self, number: int, on_failure: Callable[[], None]) -> None:
        lane = self._lanes[number]
        try:
            lane.warm(self._shapes)
        except Exception as error:
            lane.state = "out"
            if self._closed:
                return
            if isinstance(error, (InputError, CaptureError)) or not self.room.retire(number, error):
                self.failure = self.failure or error
                self.room.close(error)
                on_failure()
            else:
                log.warning("%s is out, and the other workers take over: %s", lane.report()["device"], error)
            return
        log.info("%s is ready", lane.report()["device"])
        while self._serve_one_batch(number):
            pass

    def _serve_one_batch(self, number: int) -> bool:
        if (taken := self.room.take(number)) is None:
            return False
        batch, size = taken
        try:
            pictures = self._lanes[number].render(batch, size)
        except Exception as error:
            if not isinstance(error, (InputError, CancelledError)):
                log.warning("a batch failed: %s", error)
            self.room.hand_back(batch, number, error)
        else:
            self.metrics.batches.labels(size).inc()
            self.room.deliver(batch, pictures)
        return True


def _check_limit(field: str, value: int | None, limit: int, flag: str) -> None:
    if value is not None and not 1 <= value <= limit:
        raise Refusal(f"{field} must be from 1 to {limit} on this server ({flag}), not {value}", field)
