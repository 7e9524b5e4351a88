"""A whole run: which pictures it makes, in which batches."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from sdgraph._errors import InputError
from sdgraph.api.options import ModelInfo
from sdgraph.api.request import LONGEST_PROMPT, Item, Request, Settings
from sdgraph.host.text import read_lines

MOST_PICTURES = 100_000_000
GRID_PAGE = 64
_MOST_PROMPT_MEGABYTES = 256


def prompts_in(path: Path) -> Iterator[str]:
    for number, line in enumerate(read_lines(path, _MOST_PROMPT_MEGABYTES, "prompt file"), 1):
        if len(line) > LONGEST_PROMPT:
            raise InputError(f"{path}, line {number}: longer than the limit of {LONGEST_PROMPT:,} characters")
        if line.strip():
            yield line.strip()


@dataclass(frozen=True)
class Job:
    first: Item  # the first picture; the others differ in seed, and in prompt if there is a prompt file
    settings: Settings
    n_samples: int
    n_iter: int
    prompt_file: Path | None = None  # the run's own clean copy
    prompt_count: int = 0
    repeat: int = 1
    stream: bool = False
    fixed_code: bool = False
    n_rows: int = 0
    saves_pictures: bool = True
    saves_grids: bool = True
    latent_shape: tuple[int | None, int | None] = (None, None)  # --C and --f, if given

    def __post_init__(self) -> None:
        if self.total > MOST_PICTURES:
            raise InputError(f"{self.total:,} pictures pass the limit of {MOST_PICTURES:,} for one run")
        if self.first.seed + self.total >= 2**63:
            raise InputError("the seed is too large; each picture adds one to it, and all must stay below 2**63")
        Request((self.first,), self.settings, self.n_samples)

    @property
    def total(self) -> int:
        return self.n_iter * (self.prompt_count * self.repeat if self.prompt_file else self.n_samples)

    @property
    def pages(self) -> int:
        return -(-self.total // GRID_PAGE) if self.saves_grids else 0

    def check(self, info: ModelInfo) -> None:
        Request((self.first,), self.settings, stream=(0, 0) if self.stream else None).resolved(info)
        for flag, given, own in zip(
            ("--C", "--f"), self.latent_shape, (info.latent_channels, info.factor), strict=True
        ):
            if given not in (None, own):
                raise InputError(f"{flag} is {given}, but this model's is {own}; leave the flag out")

    def batches(self) -> Iterator[tuple[int, Request]]:
        """Yield the index of each batch's first picture, and its request."""
        size, prompts, first = min(self.n_samples, self.total), self._prompts(), self.first
        for number, start in enumerate(range(0, self.total, size)):
            seed = first.seed + (0 if self.fixed_code else start)
            texts = enumerate(itertools.islice(prompts, size))
            items = tuple(Item(text, seed + place, first.negative_prompt, first.scale) for place, text in texts)
            stream = (first.seed, 0 if self.fixed_code else number) if self.stream else None
            yield start, Request(items, self.settings, size, stream)

    def _prompts(self) -> Iterator[str | None]:
        for _ in range(self.n_iter):
            if self.prompt_file is None:
                yield from itertools.repeat(self.first.prompt, self.n_samples)
                continue
            with self.prompt_file.open(encoding="utf-8") as lines:
                for line in lines:
                    yield from itertools.repeat(line.rstrip("\n"), self.repeat)
