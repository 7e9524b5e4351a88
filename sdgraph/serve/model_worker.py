"""One device of the server: its worker, and the model that the worker holds."""

from __future__ import annotations

import contextlib
import threading
from typing import Any

from PIL import Image

from sdgraph._errors import SdgraphError
from sdgraph.api.infotext import describe
from sdgraph.api.options import ModelInfo
from sdgraph.api.request import Item, Request, Settings
from sdgraph.jobs.task import Batch
from sdgraph.workers.placement import Card
from sdgraph.workers.pool import CardWorker
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError

from .model_store import Model
from .task import ServerTask


class ModelWorker:
    def __init__(self, card: Card, model: Model, supervision: Supervision) -> None:
        self._card, self._model, self._supervision = card, model, supervision
        self._worker = CardWorker(card, model.options, supervision, None)
        self._replacing, self._closed = threading.Lock(), False
        self.state, self.images = "starting", 0

    def warm(self, shapes: list[tuple[int, int, int]]) -> None:
        info = self._load(self._model)
        for width, height, batch in shapes or [(info.defaults.size, info.defaults.size, 1)]:
            request = Request((Item(None, 0),), Settings(1, width=width, height=height), batch)
            self._worker.render(request.resolved(info))
        self.state = "ready"

    def render(self, batch: Batch[ServerTask]) -> list[Image.Image]:
        def progress(done: int, total: int) -> None:
            batch.show_progress(done, total)
            if all(task.done.done() for task, _ in batch.places):
                self._worker.cancel()

        first = batch.places[0][0]
        info = self._load(first.model)
        items = tuple(task.items[index] for task, index in batch.places)
        request = Request(items, first.settings, batch.size).resolved(info)
        pictures = self._worker.render(request, progress)
        describe(pictures, request, info, first.model.hash.get())
        self.images += len(pictures)
        return pictures

    def report(self) -> dict[str, Any]:
        return self._worker.report() | {"state": self.state, "pid": self._worker.pid, "images": self.images}

    def close(self) -> None:
        with self._replacing:
            self._closed = True
            self._worker.close()

    def _load(self, model: Model) -> ModelInfo:
        if model is not self._model and not self._swap_weights(model):
            with self._replacing:
                if self._closed:
                    raise CancelledError("the worker was closed")
                self._worker.close()
                self._worker = CardWorker(self._card, model.options, self._supervision, None)
        self._model = model
        model.info = self._worker.start()
        return model.info

    def _swap_weights(self, model: Model) -> bool:
        """This keeps the graphs. It takes the same architecture, and no --config, which would carry over."""
        if self._worker.pid and not (model.options.config or self._model.options.config):
            with contextlib.suppress(SdgraphError):
                self._worker.change_weights("load_weights", str(model.path), None)
                return True
        return False
