"""Run records: they reserve a run's file numbers, and let `--resume` complete it.

A record is `.sdgraph/run-N.json` in the output folder. Which pictures are done is not in it: each
PNG names its run and index, so the two can't disagree after a crash.
"""

from __future__ import annotations

import contextlib
import errno
import hashlib
import json
import logging
import os
import re
import tempfile
from collections.abc import Iterator, Mapping
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import filelock

from sdgraph._errors import InputError, SdgraphError
from sdgraph.host.files import write_over
from sdgraph.host.input_files import confirm

from .job import Job

log = logging.getLogger("sdgraph")

FORMAT = 3
PICTURE_NAME = re.compile(r"(\d+)(?:-.*)?\.(?:png|jpg|webp|mp4)", re.DOTALL)  # an input's name may follow the number
GRID_NAME = re.compile(r"grid-(\d+)\.png")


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
    files: dict[str, str] = field(default_factory=dict)  # the hash of each input file, by its path

    @property
    def tag(self) -> str:
        """The run's id, which is stored in its pictures.

        It ignores the device, so that every device writes the same files.
        """
        facts = (self.number, self.first_picture, self.first_grid, self.pictures, self.flags.get("seed"))
        return hashlib.sha256(repr(facts).encode()).hexdigest()[:12]


def _migrated(data: dict[str, Any]) -> dict[str, Any]:
    """Turn an older record into one of this version, by writing out the defaults that its run was made with."""
    if data["format"] not in (1, 2):
        return data
    flags = data["flags"]
    implied: dict[str, Any] = {"sde_noise": "independent", "penultimate_sigma": "keep"}
    implied |= {"control_preprocessor": ["none"]} if flags.get("controlnet") else {}
    if data["format"] == 1:
        # Mixed precision came with --max_memory, and settings on a prompt file's lines came with --compare.
        implied |= {
            "prompt_syntax": "plain",
            "auto_is_mixed": "max_memory" in flags,
            "lines_have_settings": "compare" in flags,
        }
    return data | {"format": FORMAT, "flags": implied | flags}


def numbered(folder: Path, pattern: re.Pattern[str]) -> Iterator[tuple[int, Path]]:
    if folder.is_dir():
        with os.scandir(folder) as entries:
            yield from ((int(m[1]), Path(entry.path)) for entry in entries if (m := pattern.fullmatch(entry.name)))


@contextlib.contextmanager
def saving(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
        fix = "Make room on the disk, or raise the limit" if is_full else "Make the folder writable again"
        raise SdgraphError(f"can't save in {folder}: {error.strerror or error}. {fix}") from error


def make_writable(folder: Path) -> None:
    """Make the folder, and prove that it can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except (OSError, ValueError) as error:
        raise InputError(
            f"can't write to {folder}: {getattr(error, 'strerror', error)}; choose another --outdir"
        ) from error


class RunFolder:
    def __init__(self, outdir: Path) -> None:
        self.outdir, self.samples, self._records = outdir, outdir / "samples", outdir / ".sdgraph"
        self._lock: filelock.BaseFileLock | None = None
        self._prompt_copy: Path | None = None

    def open(self) -> None:
        for folder in (self.outdir, self.samples, self._records):
            make_writable(folder)

    def records(self) -> list[Record]:
        """Newest first."""
        found = []
        for _, path in sorted(numbered(self._records, re.compile(r"run-(\d+)\.json")), reverse=True):
            try:
                data = _migrated(json.loads(path.read_bytes()))
                if data["format"] != FORMAT:
                    raise ValueError(f"it has format {data['format']}, from a newer sdgraph")
                found.append(Record(**data))
            except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
                log.warning("can't read the run record %s: %s", path, error)
        return found

    def copy_prompts(self, lines: list[str]) -> Path:
        """Save a UTF-8 copy of the prompt file, since the original may be a pipe, or be edited during the run."""
        with saving(self._records), tempfile.NamedTemporaryFile(dir=self._records, delete=False) as copy:
            self._prompt_copy = Path(copy.name)
            copy.write("\n".join(lines).encode())
        return self._prompt_copy

    def adopt_prompts(self, record: Record) -> None:
        if self._prompt_copy:
            self._prompt_copy.replace(self.prompts_of(record))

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
            self.lock(record)
            self.adopt_prompts(record)
            self._write(record)
        return record

    def confirm_files(self, record: Record, hashes: Mapping[str, str]) -> None:
        """Record the input files' hashes. Raise InputError if one differs from when the run first read it."""
        known = len(record.files)
        confirm(record.files, hashes)
        if len(record.files) > known:
            self._write(record)

    def _write(self, record: Record) -> None:
        with saving(self._records):
            write_over(self._file(record, "json"), json.dumps(asdict(record), indent=1))

    def lock(self, record: Record) -> None:
        lock = filelock.FileLock(self._file(record, "lock"), timeout=0)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise InputError(f"that run is still going in {self.outdir}; there is nothing to resume yet") from None
        self._lock = lock

    def finish(self, record: Record) -> None:
        record.finished = True
        self._write(record)
        self._remove(record, "prompts", "lock")

    def abandon(self, record: Record) -> None:
        """Delete the record of a run that saved nothing and can't succeed. That frees its file numbers."""
        self._remove(record, "json", "prompts", "lock")

    def close(self) -> None:
        if self._lock:
            self._lock.release()
        if self._prompt_copy:
            self._prompt_copy.unlink(missing_ok=True)

    def _remove(self, record: Record, *suffixes: str) -> None:
        self.close()
        for suffix in suffixes:
            self._file(record, suffix).unlink(missing_ok=True)

    def _file(self, record: Record, suffix: str) -> Path:
        return self._records / f"run-{record.number:04}.{suffix}"
