"""A parsed HTTP request, and the task that stands for it in the queue."""

from __future__ import annotations

import secrets
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass

from PIL import Image

from sdgraph.api.request import Item, Settings
from sdgraph.jobs.scheduler import Task

from .model_store import ListedModel


def chosen_seed(seed: int) -> int:
    """Return the request's seed, or a random one for -1."""
    return secrets.randbelow(2**32) if seed == -1 else seed


@dataclass(frozen=True)
class GenerationRequest:
    """What an HTTP request asks for, whichever API it came through."""

    model: ListedModel
    settings: Settings
    first: Item  # the first picture; the other pictures' seeds count up from it, as in `Item.later`
    count: int
    vae: str | None
    refiner: str | None
    controlnets: tuple[str, ...] = ()  # the path of a ControlNet for each of `settings.control_image`
    postprocess: Callable[[Image.Image], Image.Image] = lambda picture: picture  # applied to each generated picture


class ServerTask(Task):
    def __init__(self, api: str, request: GenerationRequest, batch_sizes: Sequence[int], key: Hashable) -> None:
        items = tuple(request.first.later(number) for number in range(request.count))
        super().__init__(request.settings, items, batch_sizes, key)
        self.api, self.request, self.model = api, request, request.model
        self.preview: Image.Image | None = None
        self.on_delivery: Callable[[], None] = lambda: None  # called after each batch that made some of its pictures
        self.outcome = ""  # "done", "cancelled" or "failed"; set just before the future `done` completes
