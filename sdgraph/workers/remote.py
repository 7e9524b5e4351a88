"""A pipeline whose model lives in a supervised worker."""

from __future__ import annotations

import threading
import types
import weakref
from collections.abc import Iterable
from typing import Any

from PIL import Image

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
        self._worker, self._lock = SupervisedWorker(options, supervision), threading.Lock()
        self._hashes: dict[str, str] = {}  # a restarted worker reads its files again
        self._finalizer = weakref.finalize(self, self._worker.close)
        self._info = self._worker.start()
        self.runner = types.SimpleNamespace(report=self._worker.report)

    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        return self._change("set_loras", checked_loras(loras))

    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        self._change("load_weights", str(ckpt), config and str(config))

    def close(self) -> None:
        self._finalizer()

    def _change(self, method: str, *arguments: Any) -> Any:
        with self._lock:
            value = self._worker.change_weights(method, *arguments)
            self._info, self._hashes = self._worker.start(), {}
            return value

    def _render(self, request: Request, progress: Progress | None) -> list[Image.Image]:
        with self._lock:
            pictures = self._worker.render(request, progress)
            confirm(self._hashes, notes_of(pictures[0]).loaded)
            return pictures
