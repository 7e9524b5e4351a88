"""What a request asks for, and a request that the server has accepted."""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from dataclasses import dataclass, replace

from PIL import Image

from sdgraph.api.request import Item, Settings
from sdgraph.jobs.scheduler import Task

from .model_store import Model


@dataclass(frozen=True)
class Order:
    model: Model
    settings: Settings
    first: Item  # the others' seeds count up from its seed
    count: int
    vae: str | None
    refiner: str | None
    controlnets: tuple[str, ...] = ()  # one for each of the settings' hints

    @classmethod
    def plain(cls, model: Model, settings: Settings, first: Item, count: int) -> Order:
        return cls(model, settings, first, count, model.options.vae, model.options.refiner)


class ServerTask(Task):
    def __init__(self, api: str, order: Order, batch_sizes: Sequence[int], key: Hashable) -> None:
        items = tuple(replace(order.first, seed=order.first.seed + number) for number in range(order.count))
        super().__init__(order.settings, items, batch_sizes, key)
        self.api, self.order, self.model = api, order, order.model
        self.preview: Image.Image | None = None
