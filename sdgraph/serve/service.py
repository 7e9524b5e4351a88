"""The server without its HTTP: admits requests, and keeps a thread feeding each worker."""

from __future__ import annotations

import asyncio
import logging
import secrets
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any, TypeVar

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.prompt_editing import check_weights
from sdgraph.api.request import Request, Settings
from sdgraph.jobs.scheduler import Scheduler
from sdgraph.workers.placement import Card
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError
from sdgraph.workers.warm_up import Shape, warm_up_request

from .errors import Refusal
from .limits import Limits
from .metrics import Metrics
from .model_store import ModelStore
from .model_worker import ModelWorker
from .task import Order, ServerTask

log = logging.getLogger("sdgraph")
T = TypeVar("T")


def chosen_seed(seed: int | None) -> int:
    return secrets.randbelow(2**32) if seed is None or seed == -1 else seed


class Service:
    def __init__(
        self,
        store: ModelStore,
        cards: Sequence[Card],
        supervision: Supervision,
        shapes: Sequence[Shape],
        limits: Limits,
    ) -> None:
        self.store, self.limits, self._shapes = store, limits, shapes
        for width, height, _ in shapes:
            self.check_size(width, height)
        warm_up = [warm_up_request(shape, previews=True) for shape in shapes or [Shape(None, None, 1)]]
        if info := store.first.info:
            for request in warm_up:
                request.resolved(info)
        self._workers = [ModelWorker(card, store.first, supervision, warm_up) for card in cards]
        self.metrics = Metrics(self.status)
        self.scheduler = Scheduler[ServerTask](len(cards), self.metrics.ended)
        self.decoder, self._being_read = ThreadPoolExecutor(1, "decoder"), 0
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

    def activity(self, task: ServerTask | None = None) -> str:
        """What holds a task up, in its own worker or else in any; see SupervisedWorker."""
        workers = [worker for worker in self._workers if task in worker.tasks] or self._workers
        return next((worker.activity for worker in workers if worker.activity and worker.state != "out"), "")

    def check_size(self, width: int | None, height: int | None) -> None:
        for field, side in (("width", width), ("height", height)):
            check_limit(field, side, self.limits.side, "--max_side")

    def checked_steps(self, steps: int | None, field: str = "steps") -> int:
        check_limit(field, steps, self.limits.steps, "--max_steps")
        return min(Settings.steps, self.limits.steps) if steps is None else steps

    async def admit(self, api: str, build: Callable[[], tuple[Order, T]], has_pictures: bool) -> tuple[ServerTask, T]:
        """A request has its place in the queue before its pictures are decoded, and one is decoded at a time."""
        if self.scheduler.closed or self.scheduler.waiting() + self._being_read >= self.limits.queue:
            self.metrics.requests.labels(api, "rejected").inc()
            if self.scheduler.closed:
                raise Refusal(str(self.scheduler.closed), status=503)
            raise Refusal(f"{self.limits.queue} requests are waiting already; try again shortly", status=429)

        def read() -> tuple[ServerTask, T]:
            order, other = build()
            return self._task(api, order), other

        self._being_read += 1
        try:
            task, other = await asyncio.get_running_loop().run_in_executor(self.decoder if has_pictures else None, read)
        finally:
            self._being_read -= 1
        self.scheduler.add(task)
        return task, other

    def _task(self, api: str, order: Order) -> ServerTask:
        check_limit("the number of pictures", order.count, self.limits.images, "--max_images")
        first, settings = order.first, order.settings
        if info := order.model.info:  # a batch is shared, so it must not fail for one request's sake
            info = replace(info, controlnets=order.controlnets, refiner=order.refiner)
            settings = Request((first,), settings).resolved(info).settings
        self.check_size(settings.width, settings.height)
        if settings.hires_scale and settings.width and settings.height:
            check_limit("the enlarged side", max(settings.final_size(1)), self.limits.side, "--max_side")
        try:
            f"{first.prompt}{first.negative_prompt}".encode()
        except UnicodeEncodeError:
            raise Refusal("a prompt holds half of a surrogate pair, which is not text", "prompt") from None
        markup = first.markup(settings.prompt_syntax)
        loras = self.store.loras_in(*markup)  # a tag may name only a file in --lora_dir
        check_weights(*markup)
        # A batch's warnings quote its prompts, and the page shows them.
        is_alone = api == "page" or settings.init_image or settings.control_image or settings.ip_image
        key = None if is_alone else (order.model, order.vae, order.refiner, settings, loras)
        return ServerTask(api, replace(order, settings=settings), self._batch_sizes(settings), key)

    def _batch_sizes(self, settings: Settings) -> list[int]:
        info, size = self.store.first.info, (settings.width, settings.height)
        own = info.defaults.size if info else None
        warmed = [batch for width, height, batch in self._shapes if (width or own, height or own) == size]
        has_own_graphs = settings.mask or settings.control_image or settings.ip_image or settings.hires_scale
        return warmed if warmed and not has_own_graphs else [1]

    def _work(self, number: int, on_failure: Callable[[], None]) -> None:
        worker = self._workers[number]
        try:
            worker.start()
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


def check_limit(field: str, value: int | None, limit: int, flag: str) -> None:
    if value is not None and not 1 <= value <= limit:
        raise Refusal(f"{field} must be from 1 to {limit} on this server ({flag}), not {value}", field)
