"""A command-line run: which pictures it makes, and in which batches."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.api.input_pictures import open_mask, open_picture
from sdgraph.api.options import ModelInfo
from sdgraph.api.request import Item, Request, Settings

from .changes import Changes
from .comparison import Axis
from .input_folder import Input
from .prompt_file import Line, parse_lines

MOST_PICTURES = 100_000_000
_GRID_PAGE = 64


@dataclass(frozen=True)
class Job:
    first: Item  # the first picture; the others differ in seed, and as the fields below say
    settings: Settings
    n_samples: int
    n_iter: int
    prompt_file: Path | None = None  # the run's own clean copy
    prompt_count: int = 0  # how many pictures the prompt file's lines ask for
    prompt_source: str = ""  # the prompt file's name as the user gave it, for messages
    lines_have_settings: bool = True  # False when resuming an old run, in which every line is a plain prompt
    repeat: int = 1
    inputs: tuple[Input, ...] = ()  # the pictures in an img2img folder; `settings` holds the first
    axes: tuple[Axis, ...] = ()
    compared_loras: tuple[str, ...] = ()
    stream: bool = False  # --seed_mode stream
    fixed_code: bool = False
    n_rows: int = 0
    saves_pictures: bool = True
    saves_grids: bool = True
    file_format: str = "png"
    quality: int = 95
    latent_shape: tuple[int | None, int | None] = (None, None)  # --C and --f, if given

    def __post_init__(self) -> None:
        if self.total > MOST_PICTURES:
            raise InputError(f"{self.total:,} pictures pass the limit of {MOST_PICTURES:,} for one run")
        if max(self.first.seed, self.first.variation_seed or 0) + self.total >= 2**63:
            raise InputError("the seed is too large; each picture adds one to it, and all must stay below 2**63")
        Request((self.first,), self.settings, self.n_samples)
        for changes in self._cells():
            self.request_for(changes)

    @property
    def total(self) -> int:
        return self._per_input * max(len(self.inputs), 1)

    @property
    def _per_input(self) -> int:
        if self.axes:
            return math.prod(len(axis.values) for axis in self.axes)
        return self.n_iter * (self.prompt_count * self.repeat if self.prompt_file else self.n_samples)

    @property
    def page_size(self) -> int:
        """How many pictures go in one grid file, which is called a page here."""
        return self.total if self.axes else _GRID_PAGE

    @property
    def pages(self) -> int:
        return -(-self.total // self.page_size) if self.saves_grids else 0

    def input_of(self, index: int) -> Path | None:
        """Return the picture of an img2img folder that this result is made from."""
        return self.inputs[index // self._per_input].picture if self.inputs else None

    def check(self, info: ModelInfo) -> None:
        if bool(info.defaults.frames) != (self.file_format == "mp4"):
            made, commands = (
                ("videos", "txt2vid or img2vid") if info.defaults.frames else ("pictures", "txt2img or img2img")
            )
            raise InputError(f"{info.name} makes {made}; use sdgraph {commands}")
        for changes in self._cells():
            self.request_for(changes).resolved(info)
        for size, one in {one.size: one for one in self.inputs}.items():
            try:  # an input's proportions decide the side that no flag gives, which may then pass the limit
                replace(self.settings, init_image=Image.new("1", size)).resolved(info)
            except InputError as error:
                raise InputError(f"{one.picture}: {error}") from None
        for flag, given, own in zip(
            ("--C", "--f"), self.latent_shape, (info.latent_channels, info.factor), strict=True
        ):
            if given not in (None, own):
                raise InputError(f"{flag} is {given}, but this model's is {own}; leave the flag out")

    def request_for(self, changes: Changes) -> Request:
        """Return a request for one picture, with the changes of a prompt file's line or a comparison's cell."""
        item, settings = changes.applied(self.first, self.settings)
        return Request((item,), settings, stream=(0, 0) if self.stream else None)

    def lines(self) -> Iterator[Line]:
        if self.prompt_file:
            with self.prompt_file.open(encoding="utf-8", newline="\n") as lines:
                yield from parse_lines(lines, self.prompt_source, self.lines_have_settings)

    def line_numbers(self) -> Iterator[int]:
        """Yield the prompt file's line number for each picture of the run."""
        for _ in range(self.n_iter * max(len(self.inputs), 1)):
            for line in self.lines():
                yield from itertools.repeat(line.number, line.pictures * self.repeat)

    def batches(self, is_done: Callable[[int], bool], confirm: Callable[[Path], None]) -> Iterator[tuple[int, Request]]:
        """Yield the index of each batch's first picture, and its request. A folder's finished inputs are skipped.

        `confirm` is called before an input file is read, and raises if the file has changed since the run began.
        """
        for number in range(max(len(self.inputs), 1)):
            indices, settings = range(number * self._per_input, (number + 1) * self._per_input), self.settings
            if number and all(map(is_done, indices)):
                continue
            if number:
                picture, mask, _ = self.inputs[number]
                for path in self.inputs[number].files:
                    confirm(path)
                settings = replace(
                    settings, init_image=open_picture(picture), mask=open_mask(mask) if mask else settings.mask
                )
            yield from self._batches(indices, settings)

    def _batches(self, indices: range, settings: Settings) -> Iterator[tuple[int, Request]]:
        start, size = indices.start, min(self.n_samples, len(indices))
        groups = itertools.groupby(
            self._pictures(), lambda changes: (changes.settings, changes.lora_strength, self._has_own_stream(changes))
        )
        for (_, _, has_own_stream), group in groups:
            while batch := list(itertools.islice(group, size)):
                # The run's last batch is padded to the full size, so that it reuses the graph. Other short batches are
                # made one picture at a time, since padding at every change of settings would cost more.
                is_padded = start + len(batch) == indices.stop and not batch[0].settings
                is_full_batch = (len(batch) == size or is_padded) and not has_own_stream
                for part in [batch] if is_full_batch else [[changes] for changes in batch]:
                    yield start, self._request(part, start, size if is_full_batch else 1, settings)
                    start += len(part)

    def _has_own_stream(self, changes: Changes) -> bool:
        """A batch draws all its noise from one seed stream, so a picture with a seed of its own is made alone."""
        return self.stream and "seed" in changes.item

    def _request(self, batch: list[Changes], start: int, size: int, settings: Settings) -> Request:
        items = []
        for index, changes in enumerate(batch, 0 if self.fixed_code else start):
            item = replace(self.first, **changes.item)
            items.append(item if self.axes or item.counted_seed in changes.item else item.later(index))
        stream = (self.first.seed, 0 if self.fixed_code or self.axes else start // size) if self.stream else None
        if self._has_own_stream(batch[0]):
            stream = (items[0].seed, 0)
        strength = batch[0].lora_strength
        loras = () if strength is None else tuple((path, strength) for path in self.compared_loras)
        return Request(tuple(items), batch[0].applied(self.first, settings)[1], size, stream, loras)

    def _cells(self) -> list[Changes]:
        """Return the changes for each cell of the comparison, row by row. Without --compare there is one empty cell."""
        rows = itertools.product(*(axis.values for axis in reversed(self.axes)))
        return [functools.reduce(operator.or_, cell, Changes()) for cell in rows]

    def _pictures(self) -> Iterator[Changes]:
        if self.axes:
            yield from self._cells()
        elif self.prompt_file is None:
            yield from itertools.repeat(Changes(), self._per_input)
        else:
            for iteration in range(self.n_iter):
                for line in self.lines():
                    count, name = line.pictures * self.repeat, replace(self.first, **line.changes.item).counted_seed
                    seed = line.changes.item.get(name)
                    for offset in range(iteration * count, (iteration + 1) * count):
                        yield line.changes if seed is None else line.changes | Changes({name: seed + offset})
