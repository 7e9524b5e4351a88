"""sdgraph's own pipeline, for SD 1.x, SD 2.x and SDXL."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.infotext import EMBEDDINGS
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Request
from sdgraph.diagnosis.matcher import cause_of
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.host.logs import warn_once
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models.lora import Loras
from sdgraph.models.mapped_layers import widen_before_edit
from sdgraph.reporting.report import fallback_entry
from sdgraph.runtime.dispatch.runner import GraphRunner
from sdgraph.runtime.rungs import HOST

from .loading import load_add_ons, load_model
from .local_pipeline import LocalPipeline
from .memory_budget import MemoryBudget
from .pixels import with_kept_pixels
from .sampler import SamplingLoop
from .stages import Stages

log = logging.getLogger("sdgraph")


class Pipeline(LocalPipeline):
    def __init__(self, options: ModelOptions, runner: GraphRunner, plan: MemoryPlan | None = None) -> None:
        """`plan` is what an earlier process had come to, when memory ran out."""
        super().__init__(options, runner)
        dispatcher = self._dispatcher
        named = {"text": options.text_device, "unet": None, "vae": options.vae_device}
        self._devices = {part: dispatcher.open(name) if name else dispatcher.device for part, name in named.items()}
        self._model = model = load_model(options, self._devices)
        load_add_ons(model, options, self._devices)
        self._path, precision = model.path, self._precision("unet_step", model.unet.dtype)
        self._info = replace(ModelInfo.of(model.spec, model.path, options), precision=precision)
        self._stages = Stages(model, dispatcher, self._devices, solves_on_host=options.solver_device == HOST)
        self._loop = SamplingLoop(model, self._stages, dispatcher.events, options.embeddings_dir)
        self._loras = Loras(model)
        self._follow(plan or MemoryPlan())
        self.set_loras(options.loras)
        self._budget = options.max_memory and MemoryBudget(options.max_memory, model, dispatcher.device)

    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        options = replace(self._options, ckpt=str(ckpt), config=str(config) if config else self._options.config)
        with self._lock, torch.no_grad():
            old, new = self._model, load_model(options.checked(), self._devices)
            shapes = [[p.shape for part in model.networks() for p in part.parameters()] for model in (old, new)]
            if shapes[0] != shapes[1] or (old.spec.unet, old.spec.family) != (new.spec.unet, new.spec.family):
                raise InputError(f"{ckpt} has another architecture than {old.path.name}; load it with sdgraph.load")
            for target, source in zip(old.networks(), new.networks(), strict=True):
                for weight, value in zip(target.parameters(), source.parameters(), strict=True):
                    if weight.dtype != value.dtype:
                        widen_before_edit(weight)
                    weight.copy_(value)
            old.spec, old.path, old.alphas_cumprod = new.spec, new.path, new.alphas_cumprod
            info = ModelInfo.of(new.spec, new.path, replace(options, loras=self._info.loras))
            self._options, self._path, self._info = options, new.path, replace(info, precision=self._info.precision)
            self._loras.forget()
            self._active = ()
            self.set_loras(self._info.loras)

    def _apply(self, loras: Sequence[LoraUse]) -> list[str]:
        return self._loras.set(loras)

    def _draw(self, request: Request, places: list[int], wanted: int) -> list[Image.Image]:
        for place in places:
            _warn_of_unknown_words(str(request.items[place].prompt), self._info.defaults.vocabulary)
        decoded = self._loop.decode(self._loop.latents(request, places)[:wanted])
        pictures = [with_kept_pixels(picture, request.settings) for picture in decoded]
        for picture, names in zip(pictures, self._loop.embeddings, strict=False):
            picture.info[EMBEDDINGS] = sorted(names)
        return pictures

    def _obey(self, plan: MemoryPlan) -> None:
        self._stages.follow(plan)

    def _plan_for(self, request: Request) -> MemoryPlan:
        if not self._budget:
            return self._plan
        plan = self._budget.fit(self._plan, *request.settings.final_size(self._info.factor), request.batch_size)
        if plan.tiles_vae and not self._model.vae.use_tiling:
            log.warning(
                "to fit in %g GB the VAE works in tiles, which changes pictures slightly", self._options.max_memory
            )
        self._stages.follow(plan)
        return plan

    def _mend_overflow(self, stage: str) -> None:
        dtype = self._stages.narrow_type(stage)
        if dtype is None:
            raise SdgraphError(
                f"{stage} gave NaN or infinity even in float32, so no picture was saved. "
                "The checkpoint or a LoRA is damaged, or a strength is far too high"
            )
        error = f"{stage} gave NaN or infinity in {dtype}"
        self._dispatcher.ladder.note(fallback_entry(stage, "", dtype, "float32", error, cause_of("fp16_nan")))
        self._stages.widen(stage)


def _warn_of_unknown_words(prompt: str, vocabulary: tuple[str, ...]) -> None:
    if vocabulary and not set(re.findall(r"[a-z]+", prompt.lower())) & set(vocabulary):
        warn_once(f"this model knows none of the words in {prompt[:80]!r}; it knows only: {' '.join(vocabulary)}")
