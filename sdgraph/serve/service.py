"""The server without its HTTP: admits requests, and keeps a thread feeding each worker."""

from __future__ import annotations

import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from typing import Any

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.prompt_editing import weighted_parts
from sdgraph.api.prompt_syntax import weighted_text
from sdgraph.api.prompt_tags import without_tags
from sdgraph.api.request import Item, Request, Settings
from sdgraph.jobs.scheduler import Scheduler
from sdgraph.workers.placement import Card
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError

from .errors import Refusal
from .limits import Limits
from .metrics import Metrics
from .model_store import Model, ModelStore
from .model_worker import ModelWorker
from .task import ServerTask

log = logging.getLogger("sdgraph")


def chosen_seed(seed: int | None) -> int:
    return secrets.randbelow(2**32) if seed is None or seed == -1 else seed


class Service:
    def __init__(
        self,
        store: ModelStore,
        cards: Sequence[Card],
        supervision: Supervision,
        shapes: list[tuple[int, int, int]],
        limits: Limits,
    ) -> None:
        self.store, self.limits, self._shapes = store, limits, shapes
        for width, height, batch in shapes:
            self.check_size(width, height)
            request = Request((Item(None, 0),), Settings(width=width, height=height), batch)
            if batch < 1:
                raise InputError("a batch size must be at least 1")
            if store.first.info:
                request.resolved(store.first.info)
        self._workers = [ModelWorker(card, store.first, supervision) for card in cards]
        self.metrics = Metrics(self.status)
        self.scheduler = Scheduler[ServerTask](len(cards), self.metrics.ended)
        self._admitting = threading.Lock()
        self.failure: Exception | None = None
        self._closed = False

    def start(self, on_failure: Callable[[], None]) -> None:
        """`on_failure` is called if the server can't work at all; `failure` then says why."""
        for number in range(len(self._workers)):
            threading.Thread(target=self._work, args=(number, on_failure), daemon=True).start()

    def close(self) -> None:
        self._closed = True
        self.scheduler.close(SdgraphError("the server is stopping"))
        for worker in self._workers:
            worker.close()

    def status(self) -> dict[str, Any]:
        states = {worker.state for worker in self._workers}
        return {
            "format": 1,
            "status": "ready" if states - {"out"} == {"ready"} and not self.failure else "starting",
            "model": self.store.current.path.stem,
            "waiting": self.scheduler.waiting(),
            "workers": [worker.report() for worker in self._workers],
        }

    def check_size(self, width: int | None, height: int | None) -> None:
        for field, side in (("width", width), ("height", height)):
            _check_limit(field, side, self.limits.side, "--max_side")

    def submit(self, api: str, model: Model, settings: Settings, first: Item, count: int) -> ServerTask:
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
            loras = self.store.loras_in(first.prompt or "", first.negative_prompt)
            for text, _ in [*weighted_parts(first.prompt or ""), (without_tags(first.negative_prompt), 1)]:
                weighted_text(text)
        items = tuple(Item(first.prompt, first.seed + i, first.negative_prompt, first.scale) for i in range(count))
        if model.info:  # a batch is shared, so it must not fail for one request's sake
            Request((first,), settings).resolved(model.info)
        key = (model, settings, loras) if settings.init_image is None else None
        task = ServerTask(api, model, settings, items, self._batch_sizes(settings), key)
        with self._admitting:
            if not self.scheduler.closed and self.scheduler.waiting() < self.limits.queue:
                self.scheduler.add(task)
                return task
        self.metrics.requests.labels(api, "rejected").inc()
        if self.scheduler.closed:
            raise Refusal(str(self.scheduler.closed), status=503)
        raise Refusal(f"{self.limits.queue} requests are waiting already; try again shortly", status=429)

    def _batch_sizes(self, settings: Settings) -> list[int]:
        warmed = [batch for *size, batch in self._shapes if size == [settings.width, settings.height]]
        return warmed if warmed and settings.mask is None else [1]  # inpainting has graphs of its own

    def _work(self, number: int, on_failure: Callable[[], None]) -> None:
        worker = self._workers[number]
        try:
            worker.warm(self._shapes)
        except Exception as error:
            worker.state = "out"
            self.scheduler.retire(number, worker.report()["device"], error)
            if self.scheduler.closed and not self._closed:
                self.failure = self.scheduler.closed
                on_failure()
            return
        log.info("%s is ready", worker.report()["device"])
        while self._serve_one_batch(number):
            pass

    def _serve_one_batch(self, number: int) -> bool:
        if (batch := self.scheduler.take(number)) is None:
            return False
        try:
            pictures = self._workers[number].render(batch)
        except Exception as error:
            if not isinstance(error, (InputError, CancelledError)):
                log.warning("a batch failed: %s", error)
            self.scheduler.hand_back(batch, number, error)
        else:
            self.metrics.batches.labels(batch.size).inc()
            self.scheduler.deliver(batch, pictures)
        return True


def _check_limit(field: str, value: int | None, limit: int, flag: str) -> None:
    if value is not None and not 1 <= value <= limit:
        raise Refusal(f"{field} must be from 1 to {limit} on this server ({flag}), not {value}", field)
