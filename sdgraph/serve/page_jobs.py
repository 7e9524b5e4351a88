"""Runs the page's jobs. A job is stored before it is accepted, and each of its pictures as soon as it is made."""

from __future__ import annotations

import logging
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any

from sdgraph._errors import SdgraphError
from sdgraph.api.notes import notes_of
from sdgraph.jobs.picture_files import encode, natural_format

from .a1111_request import has_pictures
from .errors import RequestError
from .page_request import PageTxt2Img, body_from_json, parse_page_request
from .page_store import PageStore
from .replies import preview_of
from .service import Service
from .task import ServerTask

log = logging.getLogger("sdgraph")

API = "page"


@dataclass(eq=False)
class _OpenJob:
    id: int  # in the store
    visitor: str
    name: str  # the page makes it up, so that a request that is sent twice starts one job
    task: ServerTask
    numbers: list[int]  # for each of the task's pictures, its index in the job; a resumed task has only the rest
    count: int  # of the job's pictures, with those from before a restart
    saved: set[int] = field(default_factory=set)  # indices in the task
    warnings: list[str] = field(default_factory=list)
    disk_error: str | None = None  # why the latest attempt to save has failed


class PageJobs:
    def __init__(self, service: Service, store: PageStore) -> None:
        self._service, self.store, self._lock = service, store, threading.RLock()
        self._open: list[_OpenJob] = []
        self._saver = ThreadPoolExecutor(1, "page")

    def resume(self) -> None:
        """Queue the missing pictures of the jobs that an earlier server left unfinished."""
        for row in self.store.open_jobs():
            try:
                task = self._service.make_task(API, parse_page_request(body_from_json(row["request"]), self._service))
            except SdgraphError as error:
                message = f"a job from before the server's restart can't go on: {error}"
                self.store.end_job(row["id"], "failed", self._service.store.without_paths(message), [])
                continue
            count = len(task.items)
            if numbers := [number for number in range(count) if number not in row["made"]]:
                task.items = tuple(task.items[number] for number in numbers)
                self._service.scheduler.add(task)
                self._follow(_OpenJob(row["id"], row["visitor"], row["name"], task, numbers, count))
            else:
                self.store.end_job(row["id"], "done", None, [])
        if self._open:
            log.info("resuming the page's unfinished jobs: %d", len(self._open))

    def close(self) -> None:
        """Save the last pictures. Call this after the service is closed."""
        with self._lock:
            for job in list(self._open):
                self._save(job)
            self._open = []
        self._saver.shutdown()

    async def prepare(self, body: PageTxt2Img) -> ServerTask:
        return await self._service.prepare(API, lambda: parse_page_request(body, self._service), has_pictures(body))

    def start(self, visitor: str, name: str, body: PageTxt2Img, task: ServerTask) -> bool:
        """Store a job and queue it. Return False if the name is taken, as when the page repeats a request."""
        request, count = body.model_dump(exclude_unset=True) | {"seed": task.items[0].seed}, len(task.items)
        with self._lock:
            if self.store.has_job(visitor, name):
                return False
            self._service.check_room(API)  # again, since other jobs may have come while this one waited for the lock
            self.store.purge()
            if reason := self.why_full(visitor, count):
                raise RequestError(reason, status=507)
            job = _OpenJob(self.store.add_job(visitor, name, request), visitor, name, task, list(range(count)), count)
            self._service.scheduler.add(task)
            self._follow(job)
        return True

    def why_full(self, visitor: str, wanted: int = 1) -> str | None:
        """Return a message if this many more pictures would pass a limit. Pictures that are queued count too."""
        limits = self._service.limits
        with self._lock:
            queued = sum(len(job.numbers) - len(job.saved) for job in self._open if job.visitor == visitor)
            count = len(self.store.picture_names(visitor)) + queued
        if count + wanted > limits.page_pictures:
            return (
                f"This server keeps {limits.page_pictures:,} pictures for you, and you have {count:,}. "
                "Delete some to make more."
            )
        if self.store.used_bytes() >= limits.page_mb << 20:
            return (
                f"The {limits.page_mb:,} MB that this server has for everyone's pictures are full. "
                "Delete some of yours, or ask its owner for more room."
            )
        return None

    def cancel(self, visitor: str, name: str) -> None:
        with self._lock:
            for job in [job for job in self._open if (job.visitor, job.name) == (visitor, name)]:
                self._service.scheduler.cancel(job.task)
                self._save(job)
                if job in self._open:  # the disk is full, or the server is stopping
                    self._end(job, "cancelled", job.disk_error)

    def statuses(self, visitor: str) -> list[dict[str, Any]]:
        """Save the visitor's finished pictures, and describe the ended jobs and then the open ones."""
        with self._lock:
            for job in [job for job in self._open if job.visitor == visitor]:
                self._save(job)
            return self.store.ended_jobs(visitor) + [self._status(job) for job in self._open if job.visitor == visitor]

    def _status(self, job: _OpenJob) -> dict[str, Any]:
        task = job.task
        return {
            "name": job.name,
            "outcome": "",
            "prompt": (task.items[0].prompt or "")[:200],
            "count": job.count,
            "made": job.count - len(job.numbers) + len(job.saved),
            "warnings": job.warnings,
            "disk_error": job.disk_error,
            "is_running": bool(task.running),
            "progress": 1 - (1 - task.progress) * len(job.numbers) / job.count,
            "step": task.step,
            "steps": task.settings.steps,
            "activity": self._service.activity(task),
            "preview": preview_of(task) if task.running else None,
        }

    def _follow(self, job: _OpenJob) -> None:
        def save_soon(_: object = None) -> None:
            if not self._service.scheduler.closed:  # after that, `close` saves the rest
                self._saver.submit(self._save, job)

        self._open.append(job)
        job.task.on_delivery = save_soon
        job.task.done.add_done_callback(save_soon)

    def _save(self, job: _OpenJob) -> None:
        """Store the job's new pictures, and its outcome. After a failure they stay in memory, for the next call."""
        task = job.task
        with self._lock:
            if job not in self._open:
                return
            has_ended = task.done.done()  # read before the pictures, so that a picture that arrives now isn't missed
            try:
                for index in sorted(set(task.pictures) - job.saved):
                    self._save_picture(job, index)
                job.disk_error, error = None, task.done.exception() if has_ended else None
                # A job that the server's stop has cut short stays open, and the next server resumes it.
                # `scheduler.closed` is the error that such a job gets.
                if has_ended and (error is None or error is not self._service.scheduler.closed):
                    self._end(job, task.outcome, self._service.store.without_paths(str(error)) if error else None)
            except SdgraphError as failure:
                if job.disk_error is None:
                    log.warning("a picture isn't saved yet: %s", failure)
                job.disk_error = str(failure)
            except Exception:  # no retry would help, and each would fail the page's poll
                log.exception("a picture can't be encoded")
                self._service.scheduler.cancel(task)
                self._end(job, "failed", "a picture can't be encoded; the server's log has the cause")

    def _save_picture(self, job: _OpenJob, index: int) -> None:
        picture = job.task.request.postprocess(job.task.pictures[index])
        kind, text = natural_format(picture), picture.info["parameters"]
        self.store.add_picture(job.id, job.numbers[index], encode(picture, kind), kind, picture.size, text)
        job.saved.add(index)
        warnings = map(self._service.store.without_paths, notes_of(picture).warnings)
        job.warnings = list(dict.fromkeys([*job.warnings, *warnings]))

    def _end(self, job: _OpenJob, outcome: str, error: str | None) -> None:
        self.store.end_job(job.id, outcome, error, job.warnings)
        self._open.remove(job)
