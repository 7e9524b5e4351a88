"""A model in this process: sorts a request into batches by their LoRAs, and rescues those that run out of memory."""

from __future__ import annotations

import abc
import gc
import threading
from collections import defaultdict
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sdgraph._errors import SdgraphError
from sdgraph.api.frontend import Frontend
from sdgraph.api.options import ModelOptions, checked_loras
from sdgraph.api.prompt_tags import lora_tags
from sdgraph.api.request import Item, Request
from sdgraph.diagnosis.matcher import diagnose_error, is_out_of_memory
from sdgraph.formats.lora_folder import LoraFolders, LoraUse
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.reporting.events import Event, PlanChanged, Progress, StageEntered, following_steps
from sdgraph.reporting.report import fallback_entry, summarise
from sdgraph.runtime.dispatch.runner import GraphRunner, dispatcher_of

from .finite import NotFiniteError


class LocalPipeline(Frontend):
    _path: Path

    def __init__(self, options: ModelOptions, runner: GraphRunner) -> None:
        self.runner, self._options = runner, options
        self._dispatcher = dispatcher_of(runner)
        self._dispatcher.device.softmax_flavor = options.softmax_flavor
        self._lock = threading.RLock()
        self._active: Sequence[LoraUse] = ()
        self._stage = "loading"

    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        with self._lock:
            checked = checked_loras(loras)
            unused = self._activate(tuple(LoraUse.of(*lora) for lora in checked))
            self._info = replace(self._info, loras=tuple((str(path), strength) for path, strength in checked))
            return unused

    def close(self) -> None:
        with self._dispatcher.device.lock:
            self._dispatcher.programs.close_all()

    @abc.abstractmethod
    def _apply(self, loras: Sequence[LoraUse]) -> list[str]:
        """Make these the only LoRAs, or raise and change nothing. Returns the keys that weren't applied."""

    @abc.abstractmethod
    def _draw(self, request: Request, places: list[int], wanted: int) -> list[Image.Image]:
        """Run one batch, and return its first `wanted` pictures. The other places are padding."""

    @abc.abstractmethod
    def _obey(self, plan: MemoryPlan) -> None: ...

    @abc.abstractmethod
    def _mend_overflow(self, stage: str) -> None:
        """Change something so that another attempt can succeed, or raise."""

    def _plan_for(self, request: Request) -> MemoryPlan:
        return self._plan

    def _batch_key(self, item: Item) -> Hashable:
        """What pictures must share, beside their LoRAs, to be made together."""
        return None

    def _precision(self, stage: str, dtype: torch.dtype) -> str:
        """Such as `float16`, or `mixed int16`: the denoiser's tensors, and its products if they differ."""
        device = self._dispatcher.device
        products = device.narrow_products(dtype) if self._dispatcher.rungs(stage, device)[0] == "fx" else None
        name = str(dtype).removeprefix("torch.")
        return f"{'mixed' if dtype == torch.float32 else name} {products}" if products else name

    def _activate(self, loras: Sequence[LoraUse]) -> list[str]:
        unused = self._apply(loras)
        self._active = loras
        return unused

    def _follow(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._dispatcher.events.send(PlanChanged(plan))
        self._obey(plan)

    def _render(self, request: Request, progress: Progress | None) -> list[Image.Image]:
        request, listening = request.resolved(self._info), self._dispatcher.events.listening
        pictures: dict[int, Image.Image] = {}
        with self._lock, listening(following_steps(progress)), listening(self._note_stage):
            for (loras, _), places in self._groups(request).items():
                while remaining := [place for place in places if place not in pictures]:
                    limit = self._plan_for(request).batch_limit
                    made = self._attempt(request, loras, remaining[:limit], min(request.batch_size, limit))
                    pictures |= zip(remaining, made, strict=False)
        return [pictures[place] for place in range(len(request.items))]

    def _note_stage(self, event: Event) -> None:
        if isinstance(event, StageEntered):
            self._stage = event.stage

    def _groups(self, request: Request) -> dict[tuple[tuple[LoraUse, ...], Hashable], list[int]]:
        groups = defaultdict[Any, list[int]](list)
        for place, item in enumerate(request.items):
            loras = tuple(LoraUse.of(*lora) for lora in (*self._info.loras, *request.loras))
            if request.settings.prompt_syntax == "a1111":
                folders = LoraFolders.around(self._path, self._options.lora_dir)
                loras += lora_tags(str(item.prompt), item.negative_prompt, folders)
            groups[loras, self._batch_key(item)].append(place)
        return groups

    @torch.inference_mode(False)
    @torch.no_grad()
    def _attempt(self, request: Request, loras: Sequence[LoraUse], places: list[int], batch: int) -> list[Image.Image]:
        """Return the pictures; or none, after changing something so that another attempt can succeed."""
        if loras != self._active:
            self._activate(loras)
        device = self._dispatcher.device
        try:
            return self._draw(request, places + places[-1:] * (batch - len(places)), len(places))
        except NotFiniteError:
            self._mend_overflow(self._stage)
        except Exception as error:
            if isinstance(error, SdgraphError) or not is_out_of_memory(error):
                raise
            if (remedy := self._plan.next(self._stage, batch, device.is_host)) is None:
                raise
            cause = diagnose_error(error, phase="replay", device=device.kind)
            entry = fallback_entry(self._stage, "", "this memory plan", remedy[1], summarise(error), cause)
            self._dispatcher.ladder.note(entry, error)
            self._follow(remedy[0])
        gc.collect()
        device.release_memory()
        return []
