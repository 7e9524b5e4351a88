"""Requests whose only purpose is to make a worker capture the graphs for a shape."""

from __future__ import annotations

from typing import NamedTuple

from sdgraph.api.request import Item, Request, Settings


class Shape(NamedTuple):
    width: int | None  # None is the model's own size
    height: int | None
    batch: int


def warm_up_request(shape: Shape, previews: bool = False) -> Request:
    width, height, batch = shape
    settings = Settings(steps=1, width=width, height=height)
    return Request((Item(None, 0),), settings, batch, previews=previews, waits_for_graphs=True)
