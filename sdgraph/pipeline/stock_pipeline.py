"""SD3, FLUX and the like: diffusers' own pipeline, accelerated, behind the same call as sdgraph's."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image
from torch import Tensor

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.notes import notes_of
from sdgraph.api.options import DiffusersPipelineInfo, ModelInfo, ModelOptions, short_name
from sdgraph.api.prompt_editing import plain_words
from sdgraph.api.request import Item, Request, Settings
from sdgraph.formats.locate import locate
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.formats.spec import Defaults
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models.diffusers_folder import load_diffusers_pipeline
from sdgraph.models.diffusers_loras import DiffusersLoras
from sdgraph.reporting.events import Events, StepsDone
from sdgraph.runtime.runner import GraphRunner

from .accelerate import attach, is_usual
from .finite import require_finite
from .loading import chosen_dtype, load_model
from .local_pipeline import LocalPipeline
from .truncation import Truncation

# Our settings, by the keywords that diffusers has for them.
_KEYWORDS = {
    "steps": "num_inference_steps",
    "schedule": "sigmas",
    "crop_top_left": "crops_coords_top_left",
    "scale": "guidance_scale",
    **{name: name for name in ("height", "width", "eta", "guidance_rescale", "original_size", "target_size")},
    "negative_prompt": "negative_prompt",
}
_TRUE_SCALE, _LENGTH = "true_cfg_scale", "max_sequence_length"
_LENGTH_STEP = 64  # a longer prompt is padded to a multiple of this many tokens, since each length has its own graph


class _PromptCutError(Exception):
    """Stops a pipeline before its first step."""


class StockPipeline(LocalPipeline):
    def __init__(self, options: ModelOptions, runner: GraphRunner, plan: MemoryPlan | None = None) -> None:
        super().__init__(options, runner)
        device, path = self._engine.device, locate(options.ckpt, None).path
        self._dtype = chosen_dtype(options, device)
        if self._dtype == torch.float16 and options.precision != "fp16" and device.has_bfloat16:
            self._dtype = torch.bfloat16  # as they were trained; several overflow in float16
        self._pipeline = pipeline = load_diffusers_pipeline(path, self._dtype).to(device.weight_device)
        self._truncation, self._needs_whole_prompt = Truncation(pipeline), False
        length = inspect.signature(pipeline.__call__).parameters.get(_LENGTH)
        self._usual_length: int | None = length.default if length and isinstance(length.default, int) else None
        pipeline.progress_bar = self._begin_steps
        attach(pipeline, runner, functools.partial(_is_captured, pipeline))
        self._info = replace(_info_of(pipeline, path), precision=self._precision("transformer", self._dtype))
        self._loras = DiffusersLoras(pipeline)
        self._follow(replace(plan or MemoryPlan(), slices_attention=True, offloads=True))  # it has neither remedy
        self.set_loras(options.loras)

    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        raise InputError(f"diffusers' {type(self._pipeline).__name__} can't swap weights; use sdgraph.load")

    def _become(self, options: ModelOptions) -> bool:
        if locate(options.ckpt, options.config).is_native:
            load_model(options, dict.fromkeys(("text", "unet", "vae"), self._engine.device))
        return False

    def _check(self, request: Request, loras: set[LoraUse]) -> None:
        self._keywords(list(request.items), request.settings)

    def _batch_keys(self, request: Request) -> Sequence[Hashable]:
        return [(item.scale, item.negative_prompt) for item in request.items]

    def _draw(self, request: Request, places: list[int], wanted: int) -> list[Image.Image]:
        items, settings = [request.items[place] for place in places], request.settings
        if (made := self._run_uncut(items, settings)) is None:
            # Each prompt gets its own length, so that a long one doesn't change the others' pictures.
            return [picture for place in places[:wanted] for picture in self._draw(request, [place], 1)]
        levels = (255 * require_finite(made[:wanted].cpu().float())).round().to(torch.uint8)
        pictures = [Image.fromarray(one.permute(1, 2, 0).contiguous().numpy()) for one in levels]
        if pictures[0].size != settings.size:
            raise InputError("this model can't make {}x{}; try {}x{}".format(*settings.size, *pictures[0].size))
        for picture in pictures:
            notes_of(picture).tiled_vae = bool(getattr(getattr(self._pipeline, "vae", None), "use_tiling", False))
        return pictures

    def _run_uncut(self, items: list[Item], settings: Settings) -> Tensor | None:
        """Run the pipeline with room for the whole prompt. None means that different prompts need different room."""
        keywords, usual = self._keywords(items, settings), self._usual_length
        self._needs_whole_prompt = settings.prompt_syntax != "plain"
        lost = 0
        if self._needs_whole_prompt and usual:  # Qwen-Image cuts the encoder's output, which no tokenizer sees
            lost = self._truncation.length([*keywords["prompt"], *keywords.get("negative_prompt", ())]) - usual
        length = usual
        for _ in range(3):  # as it is, or by that estimate; then by what the tokenizers cut
            if lost > 0:
                if len(set(keywords["prompt"])) > 1:
                    return None
                if length is None:
                    break
                keywords[_LENGTH] = length = math.ceil((length + lost) / _LENGTH_STEP) * _LENGTH_STEP
            try:
                return self._run(items, keywords)
            except _PromptCutError:
                lost = self._truncation.lost_tokens()
            except InputError as error:
                if length == usual or _LENGTH not in str(error):
                    raise
                break
        raise InputError(
            f"the prompt {keywords['prompt'][0][:40]!r}, or its negative prompt, is longer than diffusers' "
            f"{type(self._pipeline).__name__} can read. Shorten it, or pass --prompt_syntax plain to have it cut"
        )

    def _run(self, items: list[Item], keywords: dict[str, Any]) -> Tensor:
        generators = [torch.Generator().manual_seed(int(item.seed)) for item in items]
        self._truncation.reset()
        try:
            made = self._pipeline(generator=generators, output_type="pt", **keywords).images
        except ValueError as error:  # how its checks refuse
            if isinstance(error, SdgraphError):
                raise
            raise InputError(f"{type(self._pipeline).__name__} refuses this request: {error}") from error
        self._stop_if_cut()  # for a pipeline that has no progress bar
        return made

    def _begin_steps(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> _Steps:
        """The pipeline calls this as its progress bar, after it has encoded the prompts."""
        self._stop_if_cut()
        return _Steps(self._engine.events, iterable, total)

    def _stop_if_cut(self) -> None:
        if self._needs_whole_prompt and self._truncation.lost_tokens():
            raise _PromptCutError

    def _keywords(self, items: list[Item], settings: Settings) -> dict[str, Any]:
        assert self._info.diffusers
        names, first = self._info.diffusers.keywords, items[0]
        read = functools.partial(plain_words, syntax=settings.prompt_syntax, pipeline_name=self._info.diffusers.name)
        values = {name: value for name, value in vars(settings).items() if value != getattr(Settings, name)}
        values["steps"] = settings.steps
        if isinstance(settings.schedule, tuple):
            values["schedule"] = list(settings.schedule)
        if first.scale is not None:
            values["scale"] = first.scale
        if first.negative_prompt or (first.scale is not None and names.get("scale") == _TRUE_SCALE):
            values["negative_prompt"] = [read(first.negative_prompt) or " "] * len(items)
        prompts = [read(str(item.prompt)) for item in items]
        return {"prompt": prompts} | {names[name]: value for name, value in values.items() if name in names}

    def _obey(self, plan: MemoryPlan) -> None:
        if not plan.packs_weights:
            self._engine.limit_prepacking(0)
        self._tile(plan.tiles_vae)

    def _plan_for(self, request: Request) -> MemoryPlan:
        self._tile((plan := self._requested_plan(request)).tiles_vae)
        return plan

    def _tile(self, tiles: bool) -> None:
        if _can_tile(vae := getattr(self._pipeline, "vae", None)) and vae and vae.use_tiling != tiles:
            (vae.enable_tiling if tiles else vae.disable_tiling)()

    def _mend_overflow(self, stage: str) -> None:
        fix = "The model or a LoRA may be damaged" if self._dtype == torch.float32 else "Try --precision full"
        raise SdgraphError(
            f"the pipeline gave NaN or infinity in {self._info.precision}, so no picture was saved. {fix}"
        )


def _can_tile(vae: Any) -> bool:
    return hasattr(vae, "use_tiling") and hasattr(vae, "enable_tiling")


def _is_captured(pipeline: Any, name: str) -> bool:
    """A language model gets prompts of every length, and returns a cache that no graph can hold."""
    has_one_shape = type(getattr(pipeline, name)).__name__.startswith(("CLIP", "T5", "UMT5"))
    return has_one_shape if name.startswith("text_encoder") else is_usual(name)


def _info_of(pipeline: Any, path: Path) -> ModelInfo:
    defaults = {key: value.default for key, value in inspect.signature(pipeline.__call__).parameters.items()}
    keywords = {ours: theirs for ours, theirs in _KEYWORDS.items() if theirs in defaults}
    scale = defaults.get("guidance_scale")
    if defaults.get(_TRUE_SCALE, 1) > 1:  # Qwen-Image guides only if it is asked to
        keywords["scale"], scale = _TRUE_SCALE, None
    elif _TRUE_SCALE in defaults:  # FLUX is told its scale, and would drop a negative prompt
        keywords.pop("negative_prompt", None)
    denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
    config, factor = getattr(denoiser, "config", {}), getattr(pipeline, "vae_scale_factor", 1)
    latents = getattr(pipeline, "default_sample_size", None) or config.get("sample_size")
    size = defaults["height"] or (latents * factor if isinstance(latents, int) else 1024)
    patch = 2 if hasattr(pipeline, "_pack_latents") else config.get("patch_size")
    can_tile = _can_tile(getattr(pipeline, "vae", None))
    stock = DiffusersPipelineInfo(type(pipeline).__name__, type(pipeline.scheduler).__name__, keywords, can_tile)
    factor *= patch if isinstance(patch, int) else 1
    channels = getattr(getattr(pipeline, "vae", None), "config", {}).get("latent_channels", 0)
    usual = Defaults(size, scale, stock.sampler)
    return ModelInfo(short_name(str(path)), stock.name, usual, factor, channels, diffusers=stock, path=str(path))


class _Steps:
    """In the place of a pipeline's progress bar."""

    def __init__(self, events: Events, iterable: Iterable[Any] | None = None, total: int | None = None) -> None:
        self._events, self._items = events, list(() if iterable is None else iterable)
        self._done, self._total = 0, total or len(self._items)
        self.update(0)

    def update(self, steps: int = 1) -> None:
        self._done += steps
        self._events.send(StepsDone(self._done, self._total))

    def __iter__(self) -> Iterator[Any]:
        for item in self._items:
            yield item
            self.update()

    def __enter__(self) -> _Steps:
        return self

    def __exit__(self, *_: object) -> None: ...
