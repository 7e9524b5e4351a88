"""A loaded model that turns requests into pictures, and rescues those that run out of memory or overflow."""

from __future__ import annotations

import functools
import gc
import logging
import re
import threading
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.frontend import Frontend
from sdgraph.api.options import ModelInfo, ModelOptions, checked_loras
from sdgraph.api.prompt_syntax import lora_tags
from sdgraph.api.request import Request
from sdgraph.diagnosis.matcher import cause_of, diagnose_error, is_out_of_memory
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models.lora import Loras
from sdgraph.models.mapped_layers import widen_before_edit
from sdgraph.reporting.events import PlanChanged, Progress, following_steps
from sdgraph.reporting.report import fallback_entry, summarise
from sdgraph.runtime.dispatch.runner import GraphRunner, dispatcher_of
from sdgraph.runtime.rungs import HOST

from .conditioning import prompt_chunks
from .loading import load_model
from .memory_budget import MemoryBudget
from .sampler import NotFiniteError, SamplingLoop, require_finite
from .stages import Stages

log = logging.getLogger("sdgraph")


class Pipeline(Frontend):
    def __init__(self, options: ModelOptions, runner: GraphRunner, plan: MemoryPlan | None = None) -> None:
        """`plan` is what an earlier process had come to, when memory ran out."""
        self.runner, self._options = runner, options
        self._dispatcher = dispatcher = dispatcher_of(runner)
        dispatcher.device.softmax_flavor = options.softmax_flavor
        named = {"text": options.text_device, "unet": None, "vae": options.vae_device}
        self._devices = {part: dispatcher.open(name) if name else dispatcher.device for part, name in named.items()}
        self._model = model = load_model(options, self._devices)
        self._info = replace(ModelInfo.of(model.spec, model.path, options), precision=self._precision())
        self._stages = Stages(model, dispatcher, self._devices, solves_on_host=options.solver_device == HOST)
        self._loop = SamplingLoop(model, self._stages, dispatcher.events)
        self._loras = Loras(model)
        self._follow(plan or MemoryPlan())
        self._lock = threading.RLock()
        self.set_loras(options.loras)
        self._budget = options.max_memory and MemoryBudget(options.max_memory, model, dispatcher.device)

    def _precision(self) -> str:
        """Such as `float16`, or `mixed int16`: the UNet's tensors, and its products if they differ."""
        device, dtype = self._dispatcher.device, self._model.unet.dtype
        products = device.narrow_products(dtype) if self._dispatcher.rungs("unet_step", device)[0] == "fx" else None
        name = str(dtype).removeprefix("torch.")
        return f"{'mixed' if dtype == torch.float32 else name} {products}" if products else name

    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        with self._lock:
            checked = checked_loras(loras)
            unused = self._loras.set(checked)
            self._info = replace(self._info, loras=tuple((str(path), strength) for path, strength in checked))
            return unused

    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        options = replace(self._options, ckpt=str(ckpt), config=str(config) if config else self._options.config)
        with self._lock, torch.no_grad():
            old, new = self._model, load_model(options.checked(), self._devices)
            targets, sources = ([model.unet, model.vae, *model.text_encoders] for model in (old, new))
            shapes = [[p.shape for part in parts for p in part.parameters()] for parts in (targets, sources)]
            if shapes[0] != shapes[1] or (old.spec.unet, old.spec.family) != (new.spec.unet, new.spec.family):
                raise InputError(f"{ckpt} has another architecture than {old.path.name}; load it with sdgraph.load")
            for target, source in zip(targets, sources, strict=True):
                for weight, value in zip(target.parameters(), source.parameters(), strict=True):
                    if weight.dtype != value.dtype:
                        widen_before_edit(weight)
                    weight.copy_(value)
            old.spec, old.path, old.alphas_cumprod = new.spec, new.path, new.alphas_cumprod
            info = ModelInfo.of(new.spec, new.path, replace(options, loras=self._info.loras))
            self._options, self._info = options, replace(info, precision=self._info.precision)
            self._loras.forget()
            self.set_loras(self._info.loras)

    def close(self) -> None:
        with self._dispatcher.device.lock:
            self._dispatcher.programs.close_all()

    def _render(self, request: Request, progress: Progress | None) -> list[Image.Image]:
        request = request.resolved(self._info)
        pictures: dict[int, Image.Image] = {}
        following = self._dispatcher.events.listening(following_steps(progress))
        with self._lock, following, torch.inference_mode(False), torch.no_grad():
            for loras, places in self._groups(request):
                if list(loras) != self._loras.active:
                    self._loras.set(loras)
                while remaining := [place for place in places if place not in pictures]:
                    plan = self._plan_for(request)
                    part = remaining[: plan.batch_limit]
                    pictures |= zip(part, self._attempt(request, part, plan), strict=False)
        return [pictures[place] for place in range(len(request.items))]

    def _plan_for(self, request: Request) -> MemoryPlan:
        if not self._budget:
            return self._plan
        plan = self._budget.fit(self._plan, *request.settings.size, max(request.batch_size, len(request.items)))
        if plan.tiles_vae and not self._model.vae.use_tiling:
            log.warning(
                "to fit in %g GB the VAE works in tiles, which changes pictures slightly", self._options.max_memory
            )
        self._stages.follow(plan)
        return plan

    def _groups(self, request: Request) -> list[tuple[tuple[tuple[Path, float], ...], list[int]]]:
        """Sort the batch's places into those that can run together: same LoRAs, same prompt lengths."""
        syntax, groups = request.settings.prompt_syntax, defaultdict[Any, list[int]](list)
        beside = self._model.path.parent
        given = self._options.lora_dir
        folders = [Path(given)] if given else [Path.cwd(), beside, beside / "lora", beside.parent / "Lora"]
        for place, item in enumerate(request.items):
            _warn_of_unknown_words(str(item.prompt), self._info.defaults.vocabulary)
            loras = [(Path(path), strength) for path, strength in (*self._info.loras, *request.loras)]
            loras += lora_tags(str(item.prompt), folders) if syntax == "a1111" else []
            lengths = [len(prompt_chunks(text, syntax)) for text in (item.prompt, item.negative_prompt)]
            groups[(tuple(loras), *lengths)].append(place)
        return [(key[0], places) for key, places in groups.items()]

    def _attempt(self, request: Request, places: list[int], plan: MemoryPlan) -> list[Image.Image]:
        """Return the pictures; or none, after changing something so that another attempt can succeed."""
        batch = min(request.batch_size, plan.batch_limit)
        try:
            latents = self._loop.latents(request, places + places[-1:] * (batch - len(places)))
            scaled = latents[: len(places)] / self._model.spec.scale_factor
            return [_picture(self._stages.run_singly("vae_decode", one)[0], request) for one in scaled.split(1)]
        except NotFiniteError:
            self._widen()
        except Exception as error:
            if isinstance(error, SdgraphError) or not is_out_of_memory(error):
                raise
            remedy = self._plan.next(self._stages.current, batch, self._dispatcher.device.is_host)
            if remedy is None:
                raise
            cause = diagnose_error(error, phase="replay", device=self._dispatcher.device.kind)
            entry = fallback_entry(self._stages.current, "", "this memory plan", remedy[1], summarise(error), cause)
            self._dispatcher.ladder.note(entry, error)
            self._follow(remedy[0])
        gc.collect()
        self._dispatcher.device.release_memory()
        return []

    def _follow(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._dispatcher.events.send(PlanChanged(plan))
        self._stages.follow(plan)

    def _widen(self) -> None:
        stage = self._stages.current
        dtype = self._stages.narrow_type(stage)
        if dtype is None:
            raise SdgraphError(
                f"{stage} gave NaN or infinity even in float32, so no picture was saved. "
                "The checkpoint or a LoRA is damaged, or a strength is far too high"
            )
        error = f"{stage} gave NaN or infinity in {dtype}"
        self._dispatcher.ladder.note(fallback_entry(stage, "", dtype, "float32", error, cause_of("fp16_nan")))
        self._stages.widen(stage)


def _picture(decoded: torch.Tensor, request: Request) -> Image.Image:
    levels = (255 * ((require_finite(decoded) + 1) / 2).clamp(0, 1)).to(torch.uint8)  # truncated, as the original does
    picture, settings = Image.fromarray(levels.permute(1, 2, 0).contiguous().numpy()), request.settings
    if settings.init_image is None or settings.mask is None:
        return picture
    original = settings.init_image.resize(settings.size, Image.Resampling.LANCZOS)
    return Image.composite(picture, original, settings.mask.resize(settings.size))  # the VAE would blur what is kept


@functools.lru_cache(maxsize=256)
def _warn_of_unknown_words(prompt: str, vocabulary: tuple[str, ...]) -> None:
    if vocabulary and not set(re.findall(r"[a-z]+", prompt.lower())) & set(vocabulary):
        log.warning("this model knows none of the words in %r; it knows only: %s", prompt[:80], " ".join(vocabulary))
