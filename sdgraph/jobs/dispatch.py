"""Runs a job on one or more workers. Each takes the next batch when it is free; this thread saves."""

from __future__ import annotations

import contextlib
import logging
import queue
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Protocol

from PIL import Image
from tqdm import tqdm

from sdgraph._errors import CaptureError, InputError, SdgraphError
from sdgraph.api.infotext import parameters_text
from sdgraph.api.options import ModelInfo
from sdgraph.api.request import Request
from sdgraph.formats.model_hash import ModelHash

from .job import Job
from .outputs import Outputs

log = logging.getLogger("sdgraph")

Batch = tuple[int, Request]


class Worker(Protocol):
    device: str

    def start(self) -> ModelInfo: ...
    def render(self, request: Request, progress: Callable[[int, int], None] | None = None) -> list[Image.Image]: ...
    def report(self) -> dict[str, Any]: ...
    def close(self) -> None: ...


class _Backlog:
    """The batches still to make. One that a failed worker hands back goes to another."""

    def __init__(self, batches: Iterator[Batch]) -> None:
        self._batches, self._returned, self._out = batches, list[Batch](), 0
        self._changed = threading.Condition()

    def take(self) -> Batch | None:
        with self._changed:
            while (
                batch := self._returned.pop() if self._returned else next(self._batches, None)
            ) is None and self._out:
                self._changed.wait()
            self._out += batch is not None
            return batch

    def settle(self, unfinished: Batch | None) -> None:
        with self._changed:
            self._out -= 1
            self._returned += [unfinished] if unfinished else []
            self._changed.notify_all()


class Dispatch:
    def __init__(self, job: Job, workers: Sequence[Worker], outputs: Outputs, model_hash: ModelHash) -> None:
        self._job, self._workers, self._outputs, self._hash = job, workers, outputs, model_hash
        self._made = [0] * len(workers)
        self._results: queue.Queue[Any] = queue.Queue(maxsize=2 * len(workers))  # a slow disk holds the workers back
        self._partial = [0.0] * len(workers)
        self._started: float | None = None
        self._seconds, self._stopping = 0.0, False

    def run(self) -> None:
        job, outputs = self._job, self._outputs
        outputs.complete_earlier_pages()
        self._remaining = sum(not outputs.is_done(index) for index in range(job.total)) if outputs.saved else job.total
        if not self._remaining:
            return
        backlog = _Backlog(batch for batch in job.batches() if self._missing(batch))
        layout = "{l_bar}{bar}| {n:.1f}/{total} pictures [{elapsed}<{remaining}]"
        with tqdm(total=self._remaining, desc="Sampling", bar_format=layout, mininterval=0.5, delay=0.01) as self._bar:
            try:
                for number in range(len(self._workers)):
                    threading.Thread(target=self._work, args=(number, backlog), daemon=True).start()
                self._collect()
            finally:
                self._stopping = True
                self._seconds = time.perf_counter() - self._started if self._started else 0.0
                for worker in self._workers:
                    worker.close()

    def report(self) -> dict[str, Any]:
        reports, images = [worker.report() for worker in self._workers], sum(self._made)
        merged = {
            key: [entry for r in reports for entry in r.get(key, [])] for key in ("stages", "fallbacks", "restarts")
        }
        return {
            **reports[0],
            **merged,
            "workers": [{"device": r["device"], "images": made} for r, made in zip(reports, self._made, strict=True)],
            "images": images,
            "seconds": self._seconds,
            "images_per_second": images / self._seconds if self._seconds else 0.0,
            "capture_seconds": max(sum(stage["capture_seconds"] for stage in r["stages"]) for r in reports),
            "peak_memory_bytes": max(r.get("peak_memory_bytes", 0) for r in reports),
        }

    def _missing(self, batch: Batch) -> int:
        return sum(not self._outputs.is_done(batch[0] + place) for place in range(len(batch[1].items)))

    def _collect(self) -> None:
        alive = len(self._workers)
        while sum(self._made) < self._remaining:
            number, result = self._results.get()
            if isinstance(result, BaseException):
                alive -= 1
                if not alive or isinstance(result, (InputError, CaptureError)):
                    raise result
                log.warning("%s is out, and the other workers take over: %s", self._workers[number].device, result)
                continue
            (start, request), info, pictures = result
            for place, picture in enumerate(pictures):
                picture.info["parameters"] = parameters_text(request, place, info, self._hash.get())
                try:
                    self._outputs.add(start + place, picture)
                except OSError as error:
                    raise SdgraphError(
                        f"can't save a picture: {error.strerror or error}. Make room on the disk"
                    ) from error
            self._made[number] += self._missing((start, request))
            self._show()

    def _work(self, number: int, backlog: _Backlog) -> None:
        worker = self._workers[number]
        try:
            info = worker.start()
            self._job.check(info)
            self._started = self._started or time.perf_counter()
            while not self._stopping and (batch := backlog.take()):
                unfinished: Batch | None = batch
                try:
                    request = batch[1].resolved(info)
                    pictures = worker.render(request, self._progress_of(number, self._missing(batch)))
                    self._partial[number], unfinished = 0.0, None
                    self._hand_in(number, ((batch[0], request), info, pictures))
                finally:
                    backlog.settle(unfinished)
        except Exception as error:
            self._hand_in(number, error)

    def _hand_in(self, number: int, result: Any) -> None:
        while not self._stopping:
            with contextlib.suppress(queue.Full):
                return self._results.put((number, result), timeout=0.5)

    def _progress_of(self, number: int, pictures: int) -> Callable[[int, int], None]:
        def progress(done: int, total: int) -> None:
            self._partial[number] = pictures * done / (total + 1)  # the decoder is the last part
            self._show()

        return progress

    def _show(self) -> None:
        self._bar.update(max(min(sum(self._made) + sum(self._partial), self._remaining) - self._bar.n, 0))
