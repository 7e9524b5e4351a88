"""The shapes that `sdgraph warmup` and `sdgraph serve --warm` capture ahead of time, and the requests that do it."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from sdgraph._errors import InputError
from sdgraph.api.fields import check_range
from sdgraph.api.request import LARGEST_BATCH, Item, Request, Settings


class Shape(NamedTuple):
    width: int | None  # None is the model's own size
    height: int | None
    batch: int


def parse_shapes(text: str, batch_sizes: Sequence[int]) -> list[Shape]:
    """Read a list such as `512x512,768x512x2`. Empty text stands for the model's own size.

    A shape that names no batch size is returned once for each of `batch_sizes`.
    """
    shapes = [] if text else [Shape(None, None, batch) for batch in batch_sizes]
    for part in text.split(",") if text else []:
        match = re.fullmatch(r"([0-9]{1,6})x([0-9]{1,6})(?:x([0-9]{1,6}))?", part.strip().lower())
        if not match:
            raise InputError(f"{part!r} is not a shape; write WIDTHxHEIGHT or WIDTHxHEIGHTxBATCH, such as 512x512")
        batches = batch_sizes if match[3] is None else [int(match[3])]
        shapes += [Shape(int(match[1]), int(match[2]), batch) for batch in batches]
    for shape in shapes:
        check_range("a batch size", shape.batch, 1, LARGEST_BATCH)
    return list(dict.fromkeys(shapes))


def warm_up_request(shape: Shape, previews: bool = False, frames: int | None = None) -> Request:
    width, height, batch = shape
    settings = Settings(steps=1, width=width, height=height, frames=frames)
    return Request((Item(None, 0),), settings, batch, previews=previews, waits_for_graphs=True, is_warm_up=True)
