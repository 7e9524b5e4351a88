"""One device of the server: its worker, and the model that the worker holds."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from dataclasses import replace
from typing import Any

from PIL import Image

from sdgraph._errors import SdgraphError
from sdgraph.api.infotext import describe
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Item, Request, Settings
from sdgraph.host.files import file_identity
from sdgraph.jobs.task import Batch
from sdgraph.workers.placement import Card, on_device
from sdgraph.workers.pool import CardWorker
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError

from .model_store import Model
from .task import Order, ServerTask


class ModelWorker:
    def __init__(self, card: Card, model: Model, supervision: Supervision) -> None:
        self._card, self._model, self._supervision = card, model, supervision
        self._options, self._identities = model.options, _identities(model.options)
        self._worker = CardWorker(card, model.options, supervision, None)
        self._replacing, self._closed = threading.Lock(), False
        self.state, self.images = "starting", 0
        self.tasks: list[ServerTask] = []  # those of the running batch

    @property
    def activity(self) -> str:
        return self._worker.activity or ("loading" if self.state == "starting" else "")

    def warm(self, shapes: list[tuple[int, int, int]]) -> None:
        self._model.info = info = self._worker.start()
        for width, height, batch in shapes or [(info.defaults.size, info.defaults.size, 1)]:
            settings = Settings(1, width=width, height=height)
            request = Request((Item(None, 0),), settings, batch, previews=True, waits_for_graphs=True)
            self._worker.render(request.resolved(info))
        self.state = "ready"

    def render(self, batch: Batch[ServerTask]) -> list[Image.Image]:
        def progress(done: int, total: int) -> None:
            batch.show_progress(done, total)
            for place, preview in self._worker.previews.items():
                batch.places[place][0].preview = preview
            if all(task.done.done() for task in self.tasks):
                self._worker.cancel()

        self.tasks = [task for task, _ in batch.places]
        try:
            order = self.tasks[0].order
            info = self._load(order)
            items = tuple(task.items[index] for task, index in batch.places)
            request = Request(items, _fitted(order, self._options), batch.size, previews=True).resolved(info)
            pictures = self._worker.render(request, progress)
        finally:
            self.tasks = []
        describe(pictures, request, info)
        order.model.hash = notes_of(pictures[0]).loaded.get(info.path)
        self.images += len(pictures)
        return pictures

    def report(self) -> dict[str, Any]:
        return self._worker.report() | {"state": self.state, "pid": self._worker.pid, "images": self.images}

    def close(self) -> None:
        with self._replacing:
            self._closed = True
            self._worker.close()

    def _load(self, order: Order) -> ModelInfo:
        options = self._options_for(order)
        identities = _identities(options)
        if options != self._options or not identities.items() <= self._identities.items():
            # The live worker reads the files first, so a bad one costs no warm graph.
            if not (self._worker.pid and self._worker.change_weights("become", on_device(options, self._card.device))):
                self._replace_worker(options)
            self._model, self._options, self._identities = order.model, options, identities
        order.model.info = self._worker.start()
        return order.model.info

    def _options_for(self, order: Order) -> ModelOptions:
        """ControlNets and a refiner stay loaded until others are needed, since changing them costs a capture."""
        own = order.model.options
        loaded = self._options if order.model is self._model else own
        controlnets = loaded.controlnets
        if not Counter(order.controlnets) <= Counter(controlnets):
            controlnets = (*own.controlnets, *(Counter(order.controlnets) - Counter(own.controlnets)).elements())
        return replace(own, vae=order.vae, controlnets=controlnets, refiner=order.refiner or loaded.refiner)

    def _replace_worker(self, options: ModelOptions) -> None:
        self.state = "starting"
        try:
            self._start_worker(options)
        except SdgraphError:
            with contextlib.suppress(SdgraphError):
                self._start_worker(self._options)
            raise
        finally:
            self.state = "ready"

    def _start_worker(self, options: ModelOptions) -> None:
        with self._replacing:
            if self._closed:
                raise CancelledError("the worker was closed")
            self._worker.close()
            self._worker = CardWorker(self._card, options, self._supervision, None)
        self._worker.start()


def _identities(options: ModelOptions) -> dict[str, Any]:
    """Empty if a file can't be read now: what is loaded then goes on, and what isn't fails to load."""
    with contextlib.suppress(OSError, SdgraphError):
        return {str(path): file_identity(path) for path in options.files()}
    return {}


def _fitted(order: Order, loaded: ModelOptions) -> Settings:
    """The order's settings, with no part for the loaded ControlNets and refiner that it doesn't use."""
    settings, changes = order.settings, dict[str, Any]()
    if loaded.refiner and not order.refiner:
        changes["refiner_start"] = 1.0
    if order.controlnets:
        unplaced, rows = list(zip(order.controlnets, settings.guides("control"), strict=True)), []
        for path in loaded.controlnets:
            place = next((place for place, (wanted, _) in enumerate(unplaced) if wanted == path), None)
            rows.append((place is not None and unplaced.pop(place)[1]) or (None, 1.0, 0.0, 1.0))
        names = ("control_image", "control_scale", "control_start", "control_end")
        changes |= zip(names, zip(*rows, strict=True), strict=True)
    return replace(settings, **changes)
