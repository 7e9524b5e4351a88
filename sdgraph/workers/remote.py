"""A pipeline whose model lives in a supervised worker."""

from __future__ import annotations

import contextlib
import threading
import types
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from PIL import Image

from sdgraph._errors import InputError
from sdgraph.api.frontend import Frontend
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelOptions, checked_loras
from sdgraph.api.request import Request
from sdgraph.host.input_files import confirm
from sdgraph.reporting.events import Progress

from .supervision import Supervision
from .supervisor import SupervisedWorker


class RemotePipeline(Frontend):
    def __init__(self, options: ModelOptions, supervision: Supervision) -> None:
        self._options, self._supervision, self._lock = options, supervision, threading.RLock()
        self._hashes: dict[str, str] = {}  # a restarted worker reads its files again
        self._weights_are_unknown = (
            False  # a change was cut off, so the worker may hold the old weights or the new ones
        )
        workers = self._workers = [SupervisedWorker(options, supervision)]  # a list, so the finalizer sees a new one
        self._finalizer = weakref.finalize(self, lambda: workers[0].close())
        self._info = self._worker.start()
        self.runner = types.SimpleNamespace(report=lambda: workers[0].report())

    @property
    def _worker(self) -> SupervisedWorker:
        return self._workers[0]

    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        with self._steady_weights():
            return self._change(self._options, "set_loras", checked_loras(loras))

    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        with self._steady_weights():
            options = replace(self._options, ckpt=str(ckpt), config=str(config) if config else self._options.config)
            options = options.checked()
            self._change(options, "load_weights", options.ckpt, options.config)

    def close(self) -> None:
        self._finalizer()

    def _change(self, options: ModelOptions, method: str, *arguments: Any) -> Any:
        """Change the worker's weights. `options` describe the model afterwards, except for its LoRAs."""
        self._weights_are_unknown = True
        try:
            value = self._worker.change_weights(method, *arguments)
        except InputError:  # a refusal changes nothing
            self._weights_are_unknown = False
            raise
        info = self._worker.start()
        # One call, so that Ctrl-C can't come between these assignments.
        vars(self).update(
            _options=replace(options, loras=info.loras), _info=info, _hashes={}, _weights_are_unknown=False
        )
        return value

    @contextlib.contextmanager
    def _steady_weights(self) -> Iterator[None]:
        with self._lock:
            if self._weights_are_unknown and self._finalizer.alive:
                self._worker.close()
                self._workers[0] = SupervisedWorker(self._options, self._supervision)
                self._weights_are_unknown = False
            yield

    def _render(self, request: Request, progress: Progress | None) -> list[Image.Image]:
        with self._steady_weights():
            pictures = self._worker.render(request, progress)
            confirm(self._hashes, notes_of(pictures[0]).loaded)
            return pictures
