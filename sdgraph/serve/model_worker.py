"""One device of the server: its worker, and the model that the worker holds."""

from __future__ import annotations

import contextlib
import threading
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL import Image

from sdgraph._errors import SdgraphError
from sdgraph.api.infotext import describe
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Request, Settings, condition_settings
from sdgraph.host.files import file_identity
from sdgraph.jobs.scheduler import Batch
from sdgraph.workers.placement import Card, on_device
from sdgraph.workers.pool import CardWorker
from sdgraph.workers.supervision import Supervision
from sdgraph.workers.supervisor import CancelledError

from .model_store import ListedModel
from .task import GenerationRequest, ServerTask


class ModelWorker:
    def __init__(self, card: Card, model: ListedModel, supervision: Supervision, warm_up: Sequence[Request]) -> None:
        """`model` is the one that the server starts with. The `warm_up` requests capture its graphs."""
        self._card, self._model, self._supervision = card, model, supervision
        self._initial_model, self._warm_up, self._is_warm = model, warm_up, False
        self._files = ModelFiles()
        self._options, self._identities = model.options, self._files.identities(model.options)
        self._worker = CardWorker(card, model.options, supervision, None)
        self._replacing, self._closed = threading.Lock(), False
        self._cancelling = threading.Lock()
        self.state, self.images = "starting", 0
        self.tasks: list[ServerTask] = []  # the tasks in the running batch

    @property
    def activity(self) -> str:
        return self._worker.activity or ("loading" if self.state == "starting" else "")

    def start(self) -> None:
        self._model.info = info = self._worker.start()
        self._warm(info)
        self.state = "ready"

    def render(self, batch: Batch[ServerTask]) -> list[Image.Image]:
        tasks = self.tasks = [task for task, _ in batch.slots]

        def cancel_if_unwanted(_: object = None) -> None:
            with self._cancelling:
                if self.tasks is tasks and all(task.done.done() for task in tasks):
                    self._worker.cancel()

        def progress(done: int, total: int) -> None:
            batch.show_progress(done, total)
            for slot, preview in self._worker.previews.items():
                batch.slots[slot][0].preview = preview
            cancel_if_unwanted()  # an earlier cancellation may have come before the render was sent to the worker

        try:
            wanted = tasks[0].request
            info = self._load(wanted)
            items = tuple(task.items[index] for task, index in batch.slots)
            request = Request(items, _settings_for_loaded(wanted, self._options), batch.size, previews=True).resolved(
                info
            )
            for task in tasks:  # only now, since loading a model and warming it must run to their end
                task.done.add_done_callback(cancel_if_unwanted)
            if all(task.done.done() for task in tasks):
                raise CancelledError("cancelled")
            pictures = self._worker.render(request, progress)
        finally:
            with self._cancelling:  # so that a late cancellation can't hit the next batch
                self.tasks = []
        _forget_unused_files(pictures, wanted, self._options)
        describe(pictures, request, info)
        wanted.model.hash = notes_of(pictures[0]).loaded.get(info.path)
        self.images += len(pictures)
        return pictures

    def report(self) -> dict[str, Any]:
        return self._worker.report() | {"state": self.state, "pid": self._worker.pid, "images": self.images}

    def close(self) -> None:
        with self._replacing:
            self._closed = True
            self._worker.close()

    def _load(self, wanted: GenerationRequest) -> ModelInfo:
        options = self._options_for(wanted)
        identities = self._files.identities(options)
        if options != self._options or not identities.items() <= self._identities.items():
            # Ask the running worker to swap its weights first. If a file is bad, that raises and the graphs survive.
            if not (
                self._worker.pid and self._worker.change_weights("switch_model", on_device(options, self._card.device))
            ):
                self._replace_worker(options)
            self._model, self._options, self._identities = wanted.model, options, identities
        wanted.model.info = info = self._worker.start()
        if wanted.model is self._initial_model and not self._is_warm:  # another model had replaced the warmed worker
            self._warm(info)
        return info

    def _warm(self, info: ModelInfo) -> None:
        self._is_warm = True  # set first, so that a failing warm-up isn't repeated for every later request
        for request in self._warm_up:
            self._worker.render(request.resolved(info))
        self._worker.warm_up = self._warm_up

    def _options_for(self, wanted: GenerationRequest) -> ModelOptions:
        """Return the options to load for a request.

        ControlNets and a refiner stay loaded until others are needed, since changing them costs a capture.
        """
        base = wanted.model.options
        loaded = self._options if wanted.model is self._model else base
        controlnets = loaded.controlnets
        if not Counter(wanted.controlnets) <= Counter(controlnets):
            controlnets = (*base.controlnets, *(Counter(wanted.controlnets) - Counter(base.controlnets)).elements())
        return replace(base, vae=wanted.vae, controlnets=controlnets, refiner=wanted.refiner or loaded.refiner)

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


def _settings_for_loaded(wanted: GenerationRequest, loaded: ModelOptions) -> Settings:
    """Return the request's settings, with the loaded ControlNets and refiner turned off where it doesn't use them."""
    settings, changes = wanted.settings, dict[str, Any]()
    if loaded.refiner and not wanted.refiner:
        changes["refiner_start"] = 1.0
    if wanted.controlnets:
        unmatched, conditions = list(zip(wanted.controlnets, settings.image_conditions("control"), strict=True)), []
        for path in loaded.controlnets:
            index = next((index for index, (name, _) in enumerate(unmatched) if name == path), None)
            conditions.append(None if index is None else unmatched.pop(index)[1])
        changes |= condition_settings("control", conditions)
    return replace(settings, **changes)


def _forget_unused_files(pictures: Sequence[Image.Image], wanted: GenerationRequest, loaded: ModelOptions) -> None:
    """Leave the refiner and the ControlNets that were loaded for other requests out of the pictures' file hashes."""
    used = {wanted.refiner, wanted.vae, str(wanted.model.path), *wanted.controlnets}
    unused = [name for name in (loaded.refiner, *loaded.controlnets) if name and name not in used]
    for notes in map(notes_of, pictures):
        notes.loaded = {
            path: value for path, value in notes.loaded.items() if not any(map(Path(path).is_relative_to, unused))
        }


class ModelFiles:
    """Detects, before each batch, that one of a model's files has changed on disk.

    Listing a model's files parses its yaml, so the list is cached until a file or one of their folders changes.
    """

    def __init__(self) -> None:
        self._options: ModelOptions | None = None
        self._files: dict[Path, Any] = {}
        self._folders: dict[Path, Any] = {}  # a folder's identity changes when a file is added, such as a yaml

    def identities(self, options: ModelOptions) -> dict[Path, Any]:
        """Return the identity of each file, or nothing if a file can't be read now.

        In that case a model that is already loaded goes on working, and loading any other reports the error.
        """
        with contextlib.suppress(OSError, SdgraphError):
            if options != self._options or any(_identities(known) != known for known in (self._files, self._folders)):
                files = options.files()
                self._files, self._folders = _identities(files), _identities({path.parent for path in files})
                self._options = options
            return self._files
        self._options = None
        return {}


def _identities(paths: Iterable[Path]) -> dict[Path, Any]:
    return {path: file_identity(path) for path in paths}
