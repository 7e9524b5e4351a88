"""A run's pictures and grids on disk, under the original scripts' names."""

from __future__ import annotations

import contextlib
import io
import itertools
import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

from PIL import Image
from PIL.PngImagePlugin import PngInfo

from sdgraph.host.files import write_new

from .job import GRID_PAGE, Job
from .record import GRID_NAME, PICTURE_NAME, Record, RunFolder, numbered

_TAG_KEY = "sdgraph"
_GRID_GAP = 2


def png_bytes(picture: Image.Image, **texts: str) -> bytes:
    chunks, data = PngInfo(), io.BytesIO()
    for key, text in texts.items():
        chunks.add_text(key, text)
    picture.save(data, "PNG", pnginfo=chunks)
    return data.getvalue()


def make_grid(pictures: list[Image.Image], per_row: int) -> Image.Image:
    """The layout of torchvision's make_grid, which the original scripts use."""
    if len(pictures) == 1:
        return pictures[0]
    columns, (width, height) = min(per_row, len(pictures)), (side + _GRID_GAP for side in pictures[0].size)
    grid = Image.new("RGB", (columns * width + _GRID_GAP, -(-len(pictures) // columns) * height + _GRID_GAP))
    for index, picture in enumerate(pictures):
        grid.paste(picture, (index % columns * width + _GRID_GAP, index // columns * height + _GRID_GAP))
    return grid


class Outputs:
    """Used by one thread at a time."""

    def __init__(self, folder: RunFolder, record: Record, job: Job) -> None:
        self._folder, self._record, self._job = folder, record, job
        self._earlier = dict(self._find(folder.samples, PICTURE_NAME, record.first_picture))
        self._earlier_pages = {page for page, _ in self._find(folder.outdir, GRID_NAME, record.first_grid)}
        self._open_pages: defaultdict[int, dict[int, Image.Image]] = defaultdict(dict)
        self.saved = len(self._earlier) + len(self._earlier_pages)

    def is_done(self, index: int) -> bool:
        """Whether an earlier process left this picture."""
        return index in self._earlier if self._job.saves_pictures else index // GRID_PAGE in self._earlier_pages

    def complete_earlier_pages(self) -> None:
        for page in sorted({index // GRID_PAGE for index in self._earlier}):
            self._save_page_if_whole(page)

    def add(self, index: int, picture: Image.Image) -> None:
        if self.is_done(index):
            return
        if self._job.saves_pictures:
            self._write(picture, index, self._folder.samples, "{:05}.png", self._record.first_picture, self._job.total)
        if self._job.saves_grids and index // GRID_PAGE not in self._earlier_pages:
            self._open_pages[index // GRID_PAGE][index] = picture
            self._save_page_if_whole(index // GRID_PAGE)

    def _save_page_if_whole(self, page: int) -> None:
        job, fresh = self._job, self._open_pages.get(page, {})
        indices = range(page * GRID_PAGE, min((page + 1) * GRID_PAGE, job.total))
        if (
            job.saves_grids
            and page not in self._earlier_pages
            and all(i in fresh or i in self._earlier for i in indices)
        ):
            pictures = [fresh.get(index) or _read(self._earlier[index]) for index in indices]
            grid = make_grid(pictures, job.n_rows or job.n_samples)
            grid.info["parameters"] = pictures[0].info["parameters"]
            self._write(grid, page, self._folder.outdir, "grid-{:04}.png", self._record.first_grid, job.pages)
            self._open_pages.pop(page, None)

    def _write(self, picture: Image.Image, index: int, folder: Path, name: str, first: int, reserved: int) -> None:
        data = png_bytes(picture, parameters=picture.info["parameters"], **{_TAG_KEY: f"1 {self._record.tag} {index}"})
        # If another program took the name, the picture goes past this run's numbers.
        numbers = itertools.chain([first + index], itertools.count(first + reserved))
        write_new(data, (folder / name.format(number) for number in numbers))
        self.saved += 1

    def _find(self, folder: Path, pattern: re.Pattern[str], first: int) -> Iterator[tuple[int, Path]]:
        for number, path in numbered(folder, pattern):
            if number >= first:
                with contextlib.suppress(OSError, ValueError), Image.open(path) as picture:
                    _, tag, index = picture.info.get(_TAG_KEY, "").split()
                    if tag == self._record.tag:
                        yield int(index), path


def _read(path: Path) -> Image.Image:
    with Image.open(path) as picture:
        return picture.copy()
