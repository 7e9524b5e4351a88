"""One device of the server: its worker, and the model that the worker holds."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from PIL import Image

from sdgraph._errors import SdgraphError
from sdgraph.api.infotext import describe
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Request, Settings
from sdgraph.jobs.scheduler import Batch
from sdgraph.workers.placement import Card, on_device
from sdgraph.workers.pool import CardWorker
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError

from .guides import guide_settings
from .model_files import ModelFiles
from .model_store import Model
from .task import Order, ServerTask


class ModelWorker:
    def __init__(self, card: Card, model: Model, supervision: Supervision, warm_up: Sequence[Request]) -> None:
        """`warm_up` captures the shapes that are kept warm for `model`, which is the server's first."""
        self._card, self._model, self._supervision = card, model, supervision
        self._first_model, self._warm_up, self._is_warm = model, warm_up, False
        self._files = ModelFiles()
        self._options, self._identities = model.options, self._files.identities(model.options)
        self._worker = CardWorker(card, model.options, supervision, None)
        self._replacing, self._closed = threading.Lock(), False
        self.state, self.images = "starting", 0
        self.tasks: list[ServerTask] = []  # those of the running batch

    @property
    def activity(self) -> str:
        return self._worker.activity or ("loading" if self.state == "starting" else "")

    def start(self) -> None:
        self._model.info = info = self._worker.start()
        self._warm(info)
        self.state = "ready"

    def render(self, batch: Batch[ServerTask]) -> list[Image.Image]:
        def progress(done: int, total: int) -> None:
            batch.show_progress(done, total)
            for place, preview in self._worker.previews.items():
                batch.slots[place][0].preview = preview
            if all(task.done.done() for task in self.tasks):
                self._worker.cancel()

        self.tasks = [task for task, _ in batch.slots]
        try:
            order = self.tasks[0].order
            info = self._load(order)
            items = tuple(task.items[index] for task, index in batch.slots)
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
        identities = self._files.identities(options)
        if options != self._options or not identities.items() <= self._identities.items():
            # The live worker reads the files first, so a bad one costs no warm graph.
            if not (self._worker.pid and self._worker.change_weights("become", on_device(options, self._card.device))):
                self._replace_worker(options)
            self._model, self._options, self._identities = order.model, options, identities
        order.model.info = info = self._worker.start()
        if order.model is self._first_model and not self._is_warm:  # its worker had made way for another model's
            self._warm(info)
        return info

    def _warm(self, info: ModelInfo) -> None:
        self._is_warm = True  # if warming fails, later requests don't fail with it
        for request in self._warm_up:
            self._worker.render(request.resolved(info))
        self._worker.warm_up = self._warm_up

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
            self._worker, self._is_warm = CardWorker(self._card, options, self._supervision, None), False
        self._worker.start()


def _fitted(order: Order, loaded: ModelOptions) -> Settings:
    """The order's settings, with no part for the loaded ControlNets and refiner that it doesn't use."""
    settings, changes = order.settings, dict[str, Any]()
    if loaded.refiner and not order.refiner:
        changes["refiner_start"] = 1.0
    if order.controlnets:
        unplaced, guides = list(zip(order.controlnets, settings.guides("control"), strict=True)), []
        for path in loaded.controlnets:
            place = next((place for place, (wanted, _) in enumerate(unplaced) if wanted == path), None)
            guides.append(None if place is None else unplaced.pop(place)[1])
        changes |= guide_settings("control", guides)
    return replace(settings, **changes)
