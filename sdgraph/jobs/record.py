"""Run records: they reserve a run's file numbers, and let `--resume` complete it.

A record is `.sdgraph/run-N.json` in the output folder. Which pictures are done is not in it: each
PNG names its run and index, so the two can't disagree after a crash.
"""

from __future__ import annotations

import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

import filelock

from sdgraph._errors import InputError
from sdgraph.host.files import write_over

from .job import Job, prompts_in

log = logging.getLogger("sdgraph")

FORMAT = 1
PICTURE_NAME, GRID_NAME = re.compile(r"(\d+)\.png"), re.compile(r"grid-(\d+)\.png")


@dataclass
class Record:
    format: int
    number: int
    command: str
    flags: dict[str, Any]  # by their command-line names, which never change
    prompt_count: int
    first_picture: int
    pictures: int
    first_grid: int
    grids: int
    finished: bool = False

    @property
    def tag(self) -> str:
        """Marks this run's PNGs. It is the same on any device, so that their files are too."""
        facts = (self.number, self.first_picture, self.first_grid, self.pictures, self.flags.get("seed"))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def numbered(folder: Path, pattern: re.Pattern[str]) -> Iterator[tuple[int, Path]]:
    if folder.is_dir():
        with os.scandir(folder) as entries:
            yield from ((int(m[1]), Path(entry.path)) for entry in entries if (m := pattern.fullmatch(entry.name)))


class RunFolder:
    def __init__(self, outdir: Path) -> None:
        self.outdir, self.samples, self._records = outdir, outdir / "samples", outdir / ".sdgraph"
        self._held: filelock.BaseFileLock | None = None
        self._staged: Path | None = None

    def open(self) -> None:
        """Make the folders, and prove that they can be written."""
        for folder in (self.outdir, self.samples, self._records):
            try:
                folder.mkdir(parents=True, exist_ok=True)
                tempfile.TemporaryFile(dir=folder).close()
            except (OSError, ValueError) as error:
                reason = getattr(error, "strerror", error)
                raise InputError(f"can't write to {folder}: {reason}; choose another --outdir") from error

    def records(self) -> list[Record]:
        """Newest first."""
        found = []
        for _, path in sorted(numbered(self._records, re.compile(r"run-(\d+)\.json")), reverse=True):
            try:
                data = json.loads(path.read_bytes())
                if data["format"] != FORMAT:
                    raise ValueError(f"it has format {data['format']}, from a newer sdgraph")
                found.append(Record(**data))
            except (OSError, ValueError, KeyError, TypeError) as error:
                log.warning("can't read the run record %s: %s", path, error)
        return found

    def copy_prompts(self, source: Path) -> tuple[Path, int]:
        """Keep a clean copy, so that the run needn't read a pipe twice or mind a later edit."""
        with tempfile.NamedTemporaryFile("w", encoding="utf-8", dir=self._records, delete=False) as copy:
            self._staged = Path(copy.name)
            count = sum(1 for prompt in prompts_in(source) if copy.write(f"{prompt}\n"))
        if not count:
            raise InputError(f"{source} holds no prompts; put one on each line")
        return self._staged, count

    def prompts_of(self, record: Record) -> Path:
        return self._file(record, "prompts")

    def begin(self, command: str, flags: dict[str, Any], job: Job) -> Record:
        with filelock.FileLock(self._records / "lock"):
            unfinished = [record for record in self.records() if not record.finished]
            pictures = [number + 1 for number, _ in numbered(self.samples, PICTURE_NAME)]
            grids = [number + 1 for number, _ in numbered(self.outdir, GRID_NAME)]
            record = Record(
                FORMAT,
                max((number + 1 for number, _ in numbered(self._records, re.compile(r"run-(\d+)\..*"))), default=0),
                command,
                flags,
                job.prompt_count,
                max([0, *pictures, *(other.first_picture + other.pictures for other in unfinished)]),
                job.total * job.saves_pictures,
                max([0, *grids, *(other.first_grid + other.grids for other in unfinished)]),
                job.pages,
            )
            self.hold(record)
            if self._staged:
                self._staged.replace(self.prompts_of(record))
            write_over(self._file(record, "json"), json.dumps(asdict(record), indent=1))
        return record

    def hold(self, record: Record) -> None:
        lock = filelock.FileLock(self._file(record, "lock"), timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"that run is still going in {self.outdir}; there is nothing to resume yet") from None
        self._held = lock

    def finish(self, record: Record) -> None:
        record.finished = True
        write_over(self._file(record, "json"), json.dumps(asdict(record), indent=1))
        self._remove(record, "prompts", "lock")

    def abandon(self, record: Record) -> None:
        """The run saved nothing and can't work, so its numbers are free again."""
        self._remove(record, "json", "prompts", "lock")

    def close(self) -> None:
        if self._held:
            self._held.release()
        if self._staged:
            self._staged.unlink(missing_ok=True)

    def _remove(self, record: Record, *suffixes: str) -> None:
        self.close()
        for suffix in suffixes:
            self._file(record, suffix).unlink(missing_ok=True)

    def _file(self, record: Record, suffix: str) -> Path:
        return self._records / f"run-{record.number:04}.{suffix}"
