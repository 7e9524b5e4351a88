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
from sdgraph.jobs.picture_files import encode

from .a1111_api import parameters_of
from .a1111_canvas import Canvas
from .task import ServerTask

KEPT_PICTURES, _KEPT_OF_ALL = 100, 1000
_KEPT_ENDED_JOBS, _KEPT_VISITORS = 16, 1000


@dataclass
class Job:
    task: ServerTask | None  # let go of once it has ended, with its pictures in memory
    canvas: Canvas | None
    count: int
    saved: set[int] = field(default_factory=set)
    warnings: list[str] = field(default_factory=list)
    outcome: str = ""  # done, cancelled or failed
    error: BaseException | None = None


@dataclass
class Visitor:
    jobs: dict[str, Job] = field(default_factory=dict)  # by the page's own name for each
    pictures: dict[str, dict[str, Any]] = field(default_factory=dict)  # oldest first


class Visitors:
    def __init__(self, folder: Path) -> None:
        self._folder, self._lock = folder, threading.RLock()
        self._visitors: OrderedDict[str, Visitor] = OrderedDict()
        self._all: deque[tuple[Visitor, str]] = deque()
        self._saver = ThreadPoolExecutor(1, "page")

    def find(self, cookie: str) -> Visitor:
        """A copy, with every finished picture. One who has asked for nothing takes no room."""
        with self._lock:
            visitor = self._visitors.get(cookie, Visitor())
            self._collect(visitor)
            return Visitor(dict(visitor.jobs), dict(visitor.pictures))

    def add(self, cookie: str, name: str, task: ServerTask, canvas: Canvas | None) -> bool:
        """False if it has a job of that name: the page sends again what got no answer."""
        with self._lock:
            visitor = self._visitors.setdefault(cookie, Visitor())
            self._visitors.move_to_end(cookie)
            if len(self._visitors) > _KEPT_VISITORS:
                self._visitors.popitem(last=False)
            if name in visitor.jobs:
                return False
            for ended in [key for key, job in visitor.jobs.items() if job.outcome][:-_KEPT_ENDED_JOBS]:
                del visitor.jobs[ended]
            visitor.jobs[name] = Job(task, canvas, len(task.items))
        task.done.add_done_callback(lambda _: self._saver.submit(self.find, cookie))
        return True

    def file(self, cookie: str, name: str) -> Path | None:
        with self._lock:
            return self._folder / name if name in self._visitors.get(cookie, Visitor()).pictures else None

    def remove(self, cookie: str, name: str) -> None:
        with self._lock:
            self._forget(self._visitors.get(cookie, Visitor()), name)

    def _forget(self, visitor: Visitor, name: str) -> None:
        if visitor.pictures.pop(name, None):
            (self._folder / name).unlink(missing_ok=True)

    def _collect(self, visitor: Visitor) -> None:
        for job_name, job in visitor.jobs.items():
            if (task := job.task) is None:
                continue
            has_ended = task.done.done()  # before the pictures are read, so that none is missed
            try:
                for index in sorted(set(task.pictures) - job.saved):
                    self._save(visitor, job_name, job, task, index)
            except OSError as error:
                job.error = error
            if has_ended:
                job.error = job.error or task.done.exception()
                job.outcome = "failed" if job.error else "cancelled" if task.cancelled else "done"
                job.task = job.canvas = None

    def _save(self, visitor: Visitor, job_name: str, job: Job, task: ServerTask, index: int) -> None:
        picture, name = task.pictures[index], f"{secrets.token_hex(12)}.png"
        picture = job.canvas.finish(picture) if job.canvas else picture
        (self._folder / name).write_bytes(encode(picture))
        job.saved.add(index)
        job.warnings = notes_of(picture).warnings
        text = picture.info["parameters"]
        visitor.pictures[name] = {"name": name, "job": job_name, "text": text, "parameters": parameters_of(text)}
        self._all.append((visitor, name))
        if len(visitor.pictures) > KEPT_PICTURES:
            self._forget(visitor, next(iter(visitor.pictures)))
        if len(self._all) > _KEPT_OF_ALL:
            self._forget(*self._all.popleft())
