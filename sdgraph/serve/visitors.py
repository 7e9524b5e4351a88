"""Each visitor's jobs and pictures. They belong to a cookie and not to a connection, so they outlast a reload."""

from __future__ import annotations

import secrets
import threading
from collections import OrderedDict, deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from sdgraph.api.notes import notes_of
from sdgraph.jobs.picture_files import encode, natural_format

from .a1111_api import parameters_of
from .task import ServerTask

_MAX_PICTURES_PER_VISITOR, _MAX_PICTURES = 100, 1000
_MAX_ENDED_JOBS, _MAX_VISITORS = 16, 1000


@dataclass
class PageJob:
    """A request that was made from the web page."""

    task: ServerTask | None  # set to None when the job has ended, to free the task's pictures
    count: int
    saved: set[int] = field(default_factory=set)  # the indices of the pictures that are on disk
    warnings: list[str] = field(default_factory=list)
    outcome: str = ""  # done, cancelled or failed
    error: BaseException | None = None


@dataclass
class Visitor:
    jobs: dict[str, PageJob] = field(default_factory=dict)  # by the page's own name for each
    pictures: dict[str, dict[str, Any]] = field(default_factory=dict)  # oldest first


class Visitors:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._visitors: OrderedDict[str, Visitor] = OrderedDict()
        self._all_pictures: deque[tuple[Visitor, str]] = deque()
        self._saver = ThreadPoolExecutor(1, "page")

    def find(self, cookie: str) -> Visitor:
        """Save the visitor's finished pictures, and return a snapshot. A visitor is stored only once it has a job."""
        with self._lock:
            visitor = self._visitors.get(cookie, Visitor())
            self._update_jobs(visitor)
            return Visitor(dict(visitor.jobs), dict(visitor.pictures))

    def add(self, cookie: str, name: str, task: ServerTask) -> bool:
        """Add a job. Return False if its name is taken, as when the page repeats a request that got no reply."""
        with self._lock:
            visitor = self._visitors.setdefault(cookie, Visitor())
            self._visitors.move_to_end(cookie)
            if len(self._visitors) > _MAX_VISITORS:
                self._visitors.popitem(last=False)
            if name in visitor.jobs:
                return False
            for ended in [key for key, job in visitor.jobs.items() if job.outcome][:-_MAX_ENDED_JOBS]:
                del visitor.jobs[ended]
            visitor.jobs[name] = PageJob(task, len(task.items))
        task.done.add_done_callback(lambda _: self._saver.submit(self.find, cookie))
        return True

    def file(self, cookie: str, name: str) -> Path | None:
        with self._lock:
            return self._folder / name if name in self._visitors.get(cookie, Visitor()).pictures else None

    def remove(self, cookie: str, name: str) -> None:
        with self._lock:
            self._delete_picture(self._visitors.get(cookie, Visitor()), name)

    def _delete_picture(self, visitor: Visitor, name: str) -> None:
        if visitor.pictures.pop(name, None):
            (self._folder / name).unlink(missing_ok=True)

    def _update_jobs(self, visitor: Visitor) -> None:
        for job_name, job in visitor.jobs.items():
            if (task := job.task) is None:
                continue
            has_ended = task.done.done()  # read before the pictures, so that a picture that arrives now isn't missed
            try:
                for index in sorted(set(task.pictures) - job.saved):
                    self._save(visitor, job_name, job, task, index)
            except OSError as error:
                job.error = error
            if has_ended:
                job.error = job.error or task.done.exception()
                job.outcome = "failed" if job.error else task.outcome
                job.task = None

    def _save(self, visitor: Visitor, job_name: str, job: PageJob, task: ServerTask, index: int) -> None:
        picture = task.request.postprocess(task.pictures[index])
        name = f"{secrets.token_hex(12)}.{natural_format(picture)}"
        (self._folder / name).write_bytes(encode(picture, natural_format(picture)))
        job.saved.add(index)
        job.warnings = notes_of(picture).warnings
        text = picture.info["parameters"]
        visitor.pictures[name] = {"name": name, "job": job_name, "text": text, "parameters": parameters_of(text)}
        self._all_pictures.append((visitor, name))
        if len(visitor.pictures) > _MAX_PICTURES_PER_VISITOR:
            self._delete_picture(visitor, next(iter(visitor.pictures)))
        if len(self._all_pictures) > _MAX_PICTURES:
            self._delete_picture(*self._all_pictures.popleft())
