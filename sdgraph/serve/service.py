"""The server apart from HTTP: it admits requests to the queue, and runs a thread that feeds each worker."""

from __future__ import annotations

import asyncio
import logging
import threading
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import Any

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.prompt_editing import check_weights
from sdgraph.api.request import Request, Settings
from sdgraph.jobs.scheduler import Scheduler
from sdgraph.workers.placement import Card
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError
from sdgraph.workers.warm_up import Shape, warm_up_request

from .errors import RequestError
from .limits import Limits
from .metrics import Metrics
from .model_store import ModelStore
from .model_worker import ModelWorker
from .task import GenerationRequest, ServerTask

log = logging.getLogger("sdgraph")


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
            self.limits.check_size(width, height)
        warm_up = [warm_up_request(shape, previews=True) for shape in shapes or [Shape(None, None, 1)]]
        if (defaults := store.initial.defaults) and defaults.frames:  # even one step of a video can take many minutes
            warm_up = [request for request in warm_up if request.settings.width]
        if info := store.initial.info:
            for request in warm_up:
                request.resolved(info)
        self._workers = [ModelWorker(card, store.initial, supervision, warm_up) for card in cards]
        self.metrics = Metrics(self.status)
        self.scheduler = Scheduler[ServerTask](len(cards), self._task_ended)
        self._decoder, self._being_parsed = ThreadPoolExecutor(1, "decoder"), 0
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
        """Return what delays a task, such as "capturing". For a waiting task, any worker's activity counts."""
        workers = [worker for worker in self._workers if task in worker.tasks] or self._workers
        return next((worker.activity for worker in workers if worker.activity and worker.state != "out"), "")

    async def admit(self, api: str, parse: Callable[[], GenerationRequest], has_pictures: bool) -> ServerTask:
        task = await self.prepare(api, parse, has_pictures)
        self.scheduler.add(task)
        return task

    async def prepare(self, api: str, parse: Callable[[], GenerationRequest], has_pictures: bool) -> ServerTask:
        """Parse a request on another thread, and return its task, which isn't queued yet.

        Decoding uploaded pictures takes much memory. So a request counts against the queue's limit before it is parsed,
        and requests with pictures are parsed one at a time.
        """
        self.check_room(api, self._being_parsed)
        executor = self._decoder if has_pictures else None
        self._being_parsed += 1
        try:
            return await asyncio.get_running_loop().run_in_executor(executor, lambda: self.make_task(api, parse()))
        finally:
            self._being_parsed -= 1

    def check_room(self, api: str, arriving: int = 0) -> None:
        """Refuse a request if the queue is closed, or is full once `arriving` other requests have joined it."""
        if self.scheduler.closed or self.scheduler.waiting() + arriving >= self.limits.queue:
            self.metrics.requests.labels(api, "rejected").inc()
            if self.scheduler.closed:
                raise RequestError(str(self.scheduler.closed), status=503)
            raise RequestError(f"{self.limits.queue} requests are waiting already; try again shortly", status=429)

    def _task_ended(self, task: ServerTask, failed: bool) -> None:
        task.outcome = "failed" if failed else "cancelled" if task.cancelled else "done"
        self.metrics.record(task)

    def make_task(self, api: str, request: GenerationRequest) -> ServerTask:
        """Check the request here, so that its errors can't fail a batch that it shares with other requests."""
        self.limits.check("images", "the number of pictures", request.count)
        first, settings = request.first, request.settings
        if info := request.model.info:
            info = replace(info, controlnets=request.controlnets, refiner=request.refiner)
            settings = Request((first,), settings).resolved(info).settings
        self.limits.check_size(settings.width, settings.height)
        if settings.hires_scale and settings.width and settings.height:
            self.limits.check("side", "the enlarged side", max(settings.final_size(1)))
        try:
            f"{first.prompt}{first.negative_prompt}".encode()
        except UnicodeEncodeError:
            raise RequestError("a prompt holds half of a surrogate pair, which is not text", "prompt") from None
        markup = first.markup(settings.prompt_syntax)
        loras = self.store.loras_in(*markup)  # a tag may name only a file in --lora_dir
        check_weights(*markup)
        # The page shows a batch's warnings, which quote its prompts. So a page's request never shares a batch.
        runs_alone = api == "page" or settings.init_image or settings.control_image or settings.ip_image
        batch_key = None if runs_alone else (request.model, request.vae, request.refiner, settings, loras)
        return ServerTask(api, replace(request, settings=settings), self._batch_sizes(settings), batch_key)

    def _batch_sizes(self, settings: Settings) -> list[int]:
        """Return the batch sizes that were captured at start for these settings, or [1] if there are none."""
        info, size = self.store.initial.info, (settings.width, settings.height)
        default_side = info.defaults.size if info else None
        warmed = [
            batch for width, height, batch in self._shapes if (width or default_side, height or default_side) == size
        ]
        needs_other_graphs = settings.mask or settings.control_image or settings.ip_image or settings.hires_scale
        return warmed if warmed and not needs_other_graphs else [1]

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
            for task in {task for task, _ in batch.slots}:
                task.on_delivery()
        return True
