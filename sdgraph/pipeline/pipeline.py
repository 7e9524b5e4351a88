"""sdgraph's own pipeline, for SD 1.x, SD 2.x and SDXL."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import Any

import torch
from PIL import Image
from torch import nn

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.capabilities import Capabilities
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelInfo, ModelOptions
from sdgraph.api.request import Request
from sdgraph.diagnosis.matcher import cause_of
from sdgraph.formats.locate import locate
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.host.input_files import LoadedFiles, content_hash
from sdgraph.host.logs import warn_once
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models.lora import Loras
from sdgraph.models.mapped_layers import widen_before_edit
from sdgraph.models.model import Model
from sdgraph.reporting.report import fallback_entry
from sdgraph.runtime.policy import HOST
from sdgraph.runtime.runner import GraphRunner

from .denoising_pass import plan_passes
from .loading import load_controlnets, load_image_adapters, load_model, load_refiner
from .local_pipeline import LocalPipeline
from .memory_budget import MemoryBudget, warn_of_tiling
from .pixels import with_kept_pixels
from .prompts import Prompts, is_short_prose
from .sampler import SamplingLoop
from .stages import STAGES, Stages
from .vocabulary import Vocabulary

log = logging.getLogger("sdgraph")

_CAPABILITIES = Capabilities(stage_roles={name: spec.role for name, spec in STAGES.items()})


class Pipeline(LocalPipeline):
    _loras: Loras

    def __init__(self, options: ModelOptions, runner: GraphRunner, plan: MemoryPlan | None = None) -> None:
        """`plan` is the memory plan to start with, after an earlier worker process ran out of memory."""
        super().__init__(options, runner)
        engine = self._engine
        named = {"text": options.text_device, "unet": None, "vae": options.vae_device}
        self._devices = {part: engine.open(name) if name else engine.device for part, name in named.items()}
        self._model = model = load_model(options, self._devices)
        model.controlnets = load_controlnets(model, options, self._devices)
        model.image_adapters = load_image_adapters(model, options, self._devices)
        model.refiner = load_refiner(model, options, self._devices)
        self._stages = Stages(model, engine, self._devices, solves_on_host=options.solver_device == HOST)
        self._loop = SamplingLoop(model, self._stages, engine.events, options.embeddings_dir, self._upscalers)
        self._loras = Loras(model)
        self._update_info(self._precision("unet_step", model.unet.dtype))
        self._follow(plan or MemoryPlan())
        self.set_loras(options.loras)

    def _update_info(self, precision: str | None) -> None:
        model, options = self._model, self._options
        self._info = replace(
            ModelInfo.of(model.spec, model.path, options), precision=precision, capabilities=_CAPABILITIES
        )
        self._budget = options.max_memory and MemoryBudget(options.max_memory, model, self._engine.device)

    def _swap_checkpoint(self, ckpt: Any, config: Any) -> None:
        with self._steady_weights():
            options = replace(self._options, ckpt=str(ckpt), config=str(config) if config else self._options.config)
            if not (swap := self._prepare_swap(replace(options, loras=self._info.loras).checked(), reloads=True)):
                name = self._model.path.name
                raise InputError(f"{ckpt} has another architecture than {name}; load it with sdgraph.load")
            self._change_weights(swap, repair=swap)

    def _switch_model(self, options: ModelOptions) -> bool:
        if not locate(options.ckpt, options.config).is_native:
            return False
        if not self._files.are_current():
            load_model(options, self._devices)  # raises for a bad file, while the old model is still there
            return False
        reloads = (options.ckpt, options.config) != (self._options.ckpt, self._options.config)
        with self._steady_weights():
            if not (swap := self._prepare_swap(options, reloads)):
                return False
            try:
                self._change_weights(swap, repair=swap)
            except Exception as error:  # the server would take an error to mean that the old model is still loaded
                log.warning("the model couldn't be changed in index (%s), so a new worker loads it", error)
                return False
            return True

    def _prepare_swap(self, options: ModelOptions, reloads: bool) -> Callable[[], None] | None:
        """Read and check every file, and return the function that swaps them in; None for another architecture.

        The old weights aren't kept, since that would double the memory. An interrupted swap is therefore completed:
        the function gives the same result from any point of an earlier call.
        """
        model, before, files = self._model, self._options, LoadedFiles(options.files())
        new = load_model(options, self._devices) if reloads or options.vae != before.vae else model
        if _architecture(new) != _architecture(model):
            return None
        has_other_nets = options.controlnets != before.controlnets
        has_other_refiner = options.refiner != before.refiner
        controlnets = load_controlnets(new, options, self._devices) if has_other_nets else model.controlnets
        refiner = load_refiner(new, options, self._devices) if has_other_refiner else model.refiner
        options = replace(options, loras=self._info.loras)
        loras = [LoraUse.of(*lora) for lora in options.loras] if reloads else []
        hashes, updates = {str(lora.path): content_hash(lora.path) for lora in loras}, self._loras.read(loras)

        def swap() -> None:
            model.controlnets, model.refiner = controlnets, refiner
            if has_other_nets:
                self._stages.update_controlnets()
            if has_other_refiner:
                self._stages.update_refiner()
            for target, source in zip(model.networks(), new.networks(), strict=True):
                if reloads or (target is model.vae and new is not model):
                    _copy_weights(target, source)
            if reloads:
                self._loras.merged.forget()
                self._loras.merged.write(updates)
                self._lora_hashes, self._request_loras = hashes, ((), {})
            model.spec, model.path, model.alphas_cumprod = new.spec, new.path, new.alphas_cumprod
            self._options, self._files = options, files
            self._update_info(self._info.precision)

        return swap

    def _batch_keys(self, request: Request) -> Sequence[Hashable]:
        """A long or marked-up prompt changes the step's shapes, and with them the rounding of its whole batch."""
        if request.settings.prompt_syntax != "auto" or len(request.items) == 1:
            return [None] * len(request.items)
        vocabulary = Vocabulary(self._model, self._options.embeddings_dir)
        return [is_short_prose(item, vocabulary) for item in request.items]

    def _validate(self, request: Request, loras: set[LoraUse]) -> None:
        self._loras.read(loras)
        self._upscalers.load(request.settings.hires_upscaler)
        vocabulary = Vocabulary(self._model, self._options.embeddings_dir)
        for denoising in plan_passes(request.settings, self._model):
            if calls := len(denoising.steps):
                Prompts(
                    request.items, denoising.settings, self._model.spec, vocabulary, None, calls, denoising.timeline
                )

    def _draw(self, request: Request, indices: list[int], wanted: int) -> list[Image.Image]:
        for index in indices:
            _warn_of_unknown_words(str(request.items[index].prompt), self._info.defaults.vocabulary)
        upscaler_hash = self._upscalers.load(request.settings.hires_upscaler)  # a bad file is refused before sampling
        decoded = self._loop.decode(self._loop.latents(request, indices)[:wanted])
        pictures = [with_kept_pixels(picture, request.settings) for picture in decoded]
        for picture in pictures:
            notes_of(picture).tiled_vae = self._model.vae.use_tiling
            notes_of(picture).named |= upscaler_hash
        for picture, files in zip(pictures, self._loop.embeddings, strict=False):
            notes_of(picture).embeddings = sorted(file.stem for file in files)
            notes_of(picture).named |= {str(file): content_hash(file) for file in sorted(files)}
        return pictures

    def _apply_plan(self, plan: MemoryPlan) -> None:
        self._stages.apply_plan(plan)

    def _plan_for(self, request: Request) -> MemoryPlan:
        plan = requested = self._requested_plan(request)
        if self._budget:
            plan = self._budget.fit(requested, *request.settings.final_size(self._info.factor), request.batch_size)
        if plan.tiles_vae and not (requested.tiles_vae or self._model.vae.use_tiling):
            warn_of_tiling(self._options.max_memory)
        self._stages.apply_plan(plan)
        return plan

    def _recover_from_overflow(self, stage: str) -> None:
        dtype = self._stages.half_dtype(stage)
        if dtype is None:
            raise SdgraphError(
                f"{stage} gave NaN or infinity even in float32, so no picture was saved. "
                "Likely the checkpoint or a LoRA holds such values, or a strength is far too high"
            )
        error = f"{stage} gave NaN or infinity in {dtype}"
        cause = cause_of("fp16_nan" if dtype == "float16" else "nan_in_float32")
        self._engine.fallbacks.note(fallback_entry(stage, "", dtype, "float32", error, cause))
        self._stages.widen(stage)


def _architecture(model: Model) -> tuple[Any, ...]:
    shapes = [weight.shape for network in model.networks() for weight in network.parameters()]
    return shapes, model.spec.unet, model.spec.family, [encoder.used for encoder in model.text_encoders]


@torch.inference_mode(False)
@torch.no_grad()
def _copy_weights(target: nn.Module, source: nn.Module) -> None:
    for weight, value in zip(target.parameters(), source.parameters(), strict=True):
        if weight.dtype != value.dtype:
            widen_before_edit(weight)
        weight.copy_(value)


def _warn_of_unknown_words(prompt: str, vocabulary: tuple[str, ...]) -> None:
    if vocabulary and not set(re.findall(r"[a-z]+", prompt.lower())) & set(vocabulary):
        warn_once(f"this model knows none of the words in {prompt[:80]!r}; it knows only: {' '.join(vocabulary)}")
