"""A run's pictures and grids on disk, under the original scripts' names."""

from __future__ import annotations

import contextlib
import itertools
import re
from collections import defaultdict
from collections.abc import Callable, Iterator
from pathlib import Path

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.api.infotext_reading import text_of
from sdgraph.api.notes import notes_of
from sdgraph.host.files import write_new
from sdgraph.host.input_files import content_hash

from .grids import labelled_grid, make_grid
from .job import Job
from .picture_files import SUFFIXES, encode, short_stem, tag_in
from .record import GRID_NAME, PICTURE_NAME, Record, RunFolder, numbered, saving


class Outputs:
    """Saves a run's pictures and grids. "Earlier" ones were saved before a resume. Not thread-safe."""

    def __init__(self, folder: RunFolder, record: Record, job: Job) -> None:
        self._folder, self._record, self._job = folder, record, job
        self._earlier = dict(self._find(folder.samples, PICTURE_NAME, record.first_picture))
        self._earlier_pages = {page for page, _ in self._find(folder.outdir, GRID_NAME, record.first_grid)}
        self._open_pages: defaultdict[int, dict[int, Image.Image]] = defaultdict(dict)
        self.saved = len(self._earlier) + len(self._earlier_pages)
        self.last_text = ""

    def is_done(self, index: int) -> bool:
        """Whether this picture was saved before the run was resumed."""
        return (
            index in self._earlier if self._job.saves_pictures else index // self._job.page_size in self._earlier_pages
        )

    def confirm_input(self, path: Path) -> None:
        """Raise InputError if this file is no longer the one in the run's record."""
        self._folder.confirm_files(self._record, {str(path): content_hash(path)})

    def save_missing_grids(self) -> None:
        for page in sorted({index // self._job.page_size for index in self._earlier}):
            self._save_page_if_complete(page)

    def add(self, index: int, picture: Image.Image) -> None:
        if self.is_done(index):
            return
        self._folder.confirm_files(self._record, notes_of(picture).files)
        self.last_text = picture.info["parameters"]
        if self._job.saves_pictures:
            data = encode(picture, self._job.file_format, self._job.quality, self._tag(index))
            source = self._job.input_of(index)
            ending = f"{f'-{short_stem(source)}' if source else ''}.{SUFFIXES[self._job.file_format]}"
            samples, first = self._folder.samples, self._record.first_picture
            self._write(data, index, samples, lambda number: f"{number:05}{ending}", first, self._job.total)
        if self._job.saves_grids and index // self._job.page_size not in self._earlier_pages:
            self._open_pages[index // self._job.page_size][index] = picture
            self._save_page_if_complete(index // self._job.page_size)

    def _save_page_if_complete(self, page: int) -> None:
        job, fresh = self._job, self._open_pages.get(page, {})
        indices = range(page * job.page_size, min((page + 1) * job.page_size, job.total))
        if (
            job.saves_grids
            and page not in self._earlier_pages
            and all(i in fresh or i in self._earlier for i in indices)
        ):
            pictures = [fresh.get(index) or _read(self._earlier[index]) for index in indices]
            labels = [axis.labels for axis in job.axes]
            grid = labelled_grid(pictures, *labels) if labels else make_grid(pictures, job.n_rows or job.n_samples)
            grid.info["parameters"] = pictures[0].info["parameters"]
            data = encode(grid, tag=self._tag(page))
            self._write(data, page, self._folder.outdir, "grid-{:04}.png".format, self._record.first_grid, job.pages)
            self._open_pages.pop(page, None)

    def _tag(self, index: int) -> str:
        return f"1 {self._record.tag} {index}"

    def _write(
        self, data: bytes, index: int, folder: Path, name: Callable[[int], str], first: int, reserved: int
    ) -> None:
        # If another program took the name, the picture goes past this run's numbers.
        numbers = itertools.chain([first + index], itertools.count(first + reserved))
        with saving(folder):
            write_new(data, (folder / name(number) for number in numbers))
        self.saved += 1

    def _find(self, folder: Path, pattern: re.Pattern[str], first: int) -> Iterator[tuple[int, Path]]:
        for number, path in numbered(folder, pattern):
            if number >= first:
                with contextlib.suppress(OSError, ValueError, InputError):
                    _, tag, index = tag_in(path).split()
                    if tag == self._record.tag:
                        yield int(index), path


def _read(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        picture.info["parameters"] = text_of(picture)
        return picture.copy()
