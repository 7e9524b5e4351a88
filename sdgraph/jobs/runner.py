"""Runs a job on one or more workers. Each takes the next batch when it is free, and the calling thread saves."""

from __future__ import annotations

import itertools
import logging
import queue
import threading
import time
from collections.abc import Iterator, Sequence
from typing import Any, Protocol

from PIL import Image
from tqdm.contrib.logging import tqdm_logging_redirect

from sdgraph._errors import SdgraphError
from sdgraph.api.infotext import describe
from sdgraph.api.options import ModelInfo
from sdgraph.api.request import Request
from sdgraph.reporting.events import Progress

from .job import Job
from .outputs import Outputs
from .prompt_file import bad_line
from .scheduler import Batch, Scheduler, Task

log = logging.getLogger("sdgraph")

_REDRAW_SECONDS = 1.0
_PHASE_LABELS = {"import": "Importing", "load": "Loading", "trace": "Tracing", "pack": "Packing", "check": "Checking"}
_LINES_AT_ONCE = 1000
_TASKS_PER_WORKER = 2  # the most that are queued, running or unsaved, so that a slow disk can't fill the memory


class Worker(Protocol):
    device: str

    def start(self) -> ModelInfo: ...
    def render(self, request: Request, progress: Progress | None = None) -> list[Image.Image]: ...
    def find_fault(self, requests: Sequence[Request]) -> tuple[int, str] | None: ...
    def report(self) -> dict[str, Any]: ...
    def close(self) -> None: ...


class _RunTask(Task):
    """One batch of the run. It is never split or merged, since `--seed_mode stream` draws noise by the batch.

    `start` is the index of its first picture in the run, and `missing` counts its pictures that aren't yet on disk.
    """

    def __init__(self, start: int, request: Request, missing: int) -> None:
        super().__init__(request.settings, request.items, [request.batch_size], key=None)
        self.start, self.request, self.missing = start, request, missing
        self.worker = -1


class JobRunner:
    def __init__(self, job: Job, workers: Sequence[Worker], outputs: Outputs, has_embeddings: bool) -> None:
        self._job, self._workers, self._outputs, self._has_embeddings = job, workers, outputs, has_embeddings
        self._checking, self._is_checked = threading.Lock(), False
        self._pictures_made = [0] * len(workers)
        self._ended: queue.Queue[_RunTask] = queue.Queue()
        self._scheduler = Scheduler[_RunTask](len(workers), lambda task, failed: self._ended.put(task))
        self._began = time.time()
        self._started: float | None = None
        self._seconds = self._sampling_seconds = 0.0

    def run(self) -> None:
        job, outputs = self._job, self._outputs
        outputs.save_missing_grids()
        remaining = sum(not outputs.is_done(index) for index in range(job.total)) if outputs.saved else job.total
        if not remaining:
            return
        layout = "{l_bar}{bar}| {unit} [{elapsed}<{remaining}]"
        with tqdm_logging_redirect(
            total=remaining,
            unit=f"0/{remaining} pictures",
            bar_format=layout,
            mininterval=0.5,
            delay=0.01,
            loggers=[log],
        ) as self._bar:
            try:
                for number in range(len(self._workers)):
                    threading.Thread(target=self._work, args=(number,), daemon=True).start()
                self._feed_and_save()
            finally:
                self._scheduler.close(SdgraphError("the run has stopped"))
                self._seconds = time.time() - self._began
                self._sampling_seconds = time.perf_counter() - self._started if self._started else 0.0
                for worker in self._workers:
                    worker.close()

    def report(self) -> dict[str, Any]:
        reports, images = [worker.report() for worker in self._workers], sum(self._pictures_made)
        merged = {
            key: [entry for r in reports for entry in r.get(key, [])] for key in ("stages", "fallbacks", "restarts")
        }
        return {
            **reports[0],
            **merged,
            "workers": [
                {"device": r["device"], "images": made} for r, made in zip(reports, self._pictures_made, strict=True)
            ],
            "images": images,
            "seconds": self._seconds,
            "sampling_seconds": self._sampling_seconds,
            "images_per_second": images / self._sampling_seconds if self._sampling_seconds else 0.0,
            "capture_seconds": max(sum(stage["capture_seconds"] for stage in r["stages"]) for r in reports),
            "peak_memory_bytes": max(r.get("peak_memory_bytes", 0) for r in reports),
        }

    def _tasks(self) -> Iterator[_RunTask]:
        for start, request in self._job.batches(self._outputs.is_done, self._outputs.confirm_input):
            if missing := sum(not self._outputs.is_done(start + index) for index in range(len(request.items))):
                yield _RunTask(start, request, missing)

    def _feed_and_save(self) -> None:
        tasks, unsaved = self._tasks(), 0
        while True:
            for task in itertools.islice(tasks, _TASKS_PER_WORKER * len(self._workers) - unsaved):
                self._scheduler.add(task)
                unsaved += 1
            if not unsaved:
                return
            try:
                ended = self._ended.get(timeout=_REDRAW_SECONDS)
            except queue.Empty:
                self._update_progress_bar()
                continue
            self._save(ended)
            unsaved -= 1

    def _save(self, task: _RunTask) -> None:
        task.done.result()
        for index, picture in sorted(task.pictures.items()):
            self._outputs.add(task.start + index, picture)
        self._pictures_made[task.worker] += task.missing
        self._update_progress_bar()

    def _work(self, number: int) -> None:
        worker, batch = self._workers[number], None
        try:
            info = worker.start()
            self._job.check(info)
            self._check_lines(worker)
            self._started = self._started or time.perf_counter()
            while batch := self._scheduler.take(number):
                batch.slots[0][0].worker = number
                self._scheduler.deliver(batch, self._render(worker, batch, info))
        except Exception as error:
            self._scheduler.retire(number, worker.device, error)
            if batch:
                self._scheduler.hand_back(batch, number, error)

    def _check_lines(self, worker: Worker) -> None:
        """Have one worker validate the prompt file's lines against the model, before any worker starts to sample."""
        job = self._job
        with self._checking:
            if self._is_checked:
                return
            checks_all = self._has_embeddings or job.settings.prompt_syntax != "plain"
            lines = (line for line in job.lines() if checks_all or len(line.changes.item) > 1 or line.changes.settings)
            while block := list(itertools.islice(lines, _LINES_AT_ONCE)):
                if fault := worker.find_fault([job.request_for(line.changes) for line in block]):
                    raise bad_line(job.prompt_source, block[fault[0]].number, fault[1])
            self._is_checked = True

    def _render(self, worker: Worker, batch: Batch[_RunTask], info: ModelInfo) -> list[Image.Image]:
        def progress(done: int, total: int) -> None:
            batch.show_progress(done, total)
            self._update_progress_bar()

        request = batch.slots[0][0].request.resolved(info)
        pictures = worker.render(request, progress)
        describe(pictures, request, info)
        return pictures

    def _update_progress_bar(self) -> None:
        if self._bar.disable:  # by TQDM_DISABLE; such a bar lacks most attributes
            return
        under_way = sum(task.missing * task.progress for task in self._scheduler.tasks())
        label = _PHASE_LABELS.get(getattr(self._workers[0], "phase", ""), "Sampling")
        label_changed = label != self._bar.desc
        self._bar.desc, self._bar.unit = label, f"{sum(self._pictures_made)}/{self._bar.total} pictures"
        if (
            not self._bar.update(max(min(sum(self._pictures_made) + under_way, self._bar.total or 0) - self._bar.n, 0))
            and label_changed
        ):
            self._bar.refresh()
