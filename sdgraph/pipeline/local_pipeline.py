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

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.frontend import Frontend
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelOptions, checked_loras
from sdgraph.api.prompt_tags import lora_tags
from sdgraph.api.request import Item, Request
from sdgraph.diagnosis.matcher import diagnose_error, is_out_of_memory
from sdgraph.formats.lora_folder import LoraFolders, LoraUse
from sdgraph.host.input_files import LoadedFiles, confirm, content_hash
from sdgraph.host.logs import collecting_warnings
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.reporting.events import Event, PlanChanged, Progress, StageEntered, following_steps
from sdgraph.reporting.report import fallback_entry, summarise
from sdgraph.runtime.dispatch.runner import GraphRunner, dispatcher_of

from .finite import NotFiniteError


class LocalPipeline(Frontend):
    def __init__(self, options: ModelOptions, runner: GraphRunner) -> None:
        self.runner, self._options = runner, options
        self._dispatcher = dispatcher_of(runner)
        self._dispatcher.device.softmax_flavor = options.softmax_flavor
        self._lock = threading.RLock()
        self._files = LoadedFiles(options.files())
        self._lora_hashes: dict[str, str] = {}  # of those that were set
        self._tagged: tuple[Sequence[LoraUse], dict[str, str]] | None = None  # those applied beside them, and hashes
        self._stage = "loading"

    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        with self._lock:
            checked = checked_loras(loras)
            hashes = {str(path): content_hash(path) for path, _ in checked}
            unused = self._apply([LoraUse.of(*lora) for lora in checked])
            self._lora_hashes, self._tagged = hashes, ((), {})
            self._info = replace(self._info, loras=tuple((str(path), strength) for path, strength in checked))
            return unused

    def close(self) -> None:
        with self._dispatcher.device.lock:
            self._dispatcher.programs.close_all()

    @abc.abstractmethod
    def _become(self, options: ModelOptions) -> bool:
        """Take on other files in place. Nothing changes if they need a new pipeline, or if one is bad and it raises."""

    @abc.abstractmethod
    def _check(self, request: Request, loras: set[LoraUse]) -> None:
        """Raise what drawing would, for a bad prompt or one of these LoRAs."""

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

    def _use(self, tagged: Sequence[LoraUse]) -> dict[str, str]:
        """Apply these beside the LoRAs that were set, and return their hashes."""
        hashes = {str(lora.path): content_hash(lora.path) for lora in tagged}
        if (tagged, hashes) != self._tagged:
            confirm(self._lora_hashes, {path: content_hash(Path(path)) for path in self._lora_hashes})
            self._apply([*(LoraUse.of(*lora) for lora in self._info.loras), *tagged])
            self._tagged = tagged, hashes
        return hashes

    def _follow(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._dispatcher.events.send(PlanChanged(plan))
        self._obey(plan)

    def _find_fault(self, requests: Sequence[Request]) -> tuple[int, str] | None:
        """The place of the first request that can't be drawn, and why."""
        fitting: set[Path] = set()
        for place, request in enumerate(requests):
            try:
                request = request.resolved(self._info)
                loras = {lora for tagged, _ in self._groups(request) for lora in tagged if lora.path not in fitting}
                self._check(request, loras)
            except InputError as error:
                return place, str(error)
            fitting |= {lora.path for lora in loras}
        return None

    def _render(self, request: Request, progress: Progress | None) -> list[Image.Image]:
        self._dispatcher.device.follow_fork()
        request, listening = request.resolved(self._info), self._dispatcher.events.listening
        with self._lock, listening(following_steps(progress)), listening(self._note_stage):
            policy, mode = self._dispatcher.policy, self._dispatcher.policy.capture
            policy.capture = "blocking" if request.waits_for_graphs else mode
            try:
                self._files.check()
                with collecting_warnings() as warnings:
                    pictures = self._draw_all(request)
            finally:
                policy.capture = mode
                loaded = self._files.hashes() | self._lora_hashes  # a changed file explains any failure too
        for picture in pictures:
            notes_of(picture).loaded, notes_of(picture).warnings = loaded, warnings
        return pictures

    @torch.inference_mode(False)
    @torch.no_grad()
    def _draw_all(self, request: Request) -> list[Image.Image]:
        pictures: dict[int, Image.Image] = {}
        for (tagged, _), places in self._groups(request).items():
            hashes = self._use(tagged)
            while remaining := [place for place in places if place not in pictures]:
                limit = self._plan_for(request).batch_limit
                made = self._attempt(request, remaining[:limit], min(request.batch_size, limit))
                pictures |= zip(remaining, made, strict=False)
            for place in places:
                notes_of(pictures[place]).named |= hashes
        return [pictures[place] for place in range(len(request.items))]

    def _note_stage(self, event: Event) -> None:
        if isinstance(event, StageEntered):
            self._stage = event.stage

    def _groups(self, request: Request) -> dict[tuple[tuple[LoraUse, ...], Hashable], list[int]]:
        groups = defaultdict[Any, list[int]](list)
        for place, item in enumerate(request.items):
            tagged = tuple(LoraUse.of(*lora) for lora in request.loras)
            if request.settings.prompt_syntax == "a1111":
                folders = LoraFolders.around(Path(self._info.path), self._options.lora_dir)
                tagged += lora_tags(str(item.prompt), item.negative_prompt, folders)
            groups[tagged, self._batch_key(item)].append(place)
        return groups

    def _attempt(self, request: Request, places: list[int], batch: int) -> list[Image.Image]:
        """Return the pictures; or none, after changing something so that another attempt can succeed."""
        device = self._dispatcher.device
        try:
            return self._draw(request, places + places[-1:] * (batch - len(places)), len(places))
        except NotFiniteError:
            self._mend_overflow(self._stage)
        except Exception as error:
            if "more than 1 value per channel" in str(error):
                raise InputError("{}x{} is too small for this model".format(*request.settings.size)) from error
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
