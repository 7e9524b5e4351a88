"""Runs FLUX, Wan and the like in diffusers' own pipelines, with captured networks, behind sdgraph's interface."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from PIL import Image

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.capabilities import capabilities_of
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelOptions, short_name
from sdgraph.api.prompt_editing import plain_words
from sdgraph.api.request import Item, Request, Settings
from sdgraph.formats.families import family_of
from sdgraph.formats.locate import Located, locate
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.host.memory_plan import MemoryPlan, StageRole
from sdgraph.models.diffusers_folder import load_diffusers_pipeline
from sdgraph.models.diffusers_loras import DiffusersLoras
from sdgraph.models.separate_files import load_from_files, release_network
from sdgraph.reporting.events import Events, StepsDone
from sdgraph.runtime.runner import GraphRunner

from .diffusers_budget import DiffusersBudget
from .diffusers_info import TRUE_SCALE, can_tile, capabilities_from, info_from, keywords_and_scale
from .loading import chosen_dtype, load_model
from .local_pipeline import LocalPipeline
from .memory_budget import warn_of_tiling
from .pixels import require_finite, with_kept_pixels
from .placement import Layout, NetworkPlacer, networks_of
from .schedulers import Schedulers
from .tasks import Tasks, call_defaults, makes_video
from .truncation import TruncationWatcher
from .video_decoding import finished_video, keeping_latents, time_axis_of

log = logging.getLogger("sdgraph")

_LENGTH = "max_sequence_length"
_LENGTH_STEP = 64  # a longer prompt is padded to a multiple of this many tokens, since each length has its own graph
_TYPICAL_LENGTH = 512  # tokens, for the memory estimate of a pipeline that has no usual length
# LTX-2 has these kinds of guidance beside the usual one. A scale of 1 turns them off too, as distilled models need.
_NO_OTHER_GUIDANCE = {
    **dict.fromkeys(("modality_scale", "audio_modality_scale", "audio_guidance_scale"), 1.0),
    **dict.fromkeys(("stg_scale", "audio_stg_scale", "guidance_rescale", "audio_guidance_rescale"), 0.0),
}


class _PromptCutError(Exception):
    """Stops a pipeline before its first step, when its tokenizers have cut the prompt short."""


class DiffusersPipeline(LocalPipeline):
    def __init__(self, options: ModelOptions, runner: GraphRunner, plan: MemoryPlan | None = None) -> None:
        super().__init__(options, runner)
        device, located = self._engine.device, locate(options.ckpt, None)
        self._family = family = located.transformer and family_of(located.transformer)
        self._dtype = chosen_dtype(options, device)
        if self._dtype == torch.float16 and options.precision != "fp16" and device.has_bfloat16:
            self._dtype = torch.bfloat16  # these models were trained in bfloat16, and several overflow in float16
        self._pipeline = pipeline = _load(located, options, self._dtype)
        self._loras = DiffusersLoras(_with_one_expert(pipeline, "transformer"), located.transformer)
        if options.refiner_loras:
            second = DiffusersLoras(
                _with_one_expert(pipeline, "transformer_2"), located.transformer
            )  # its keys are the same
            second.set([LoraUse.of(*one) for one in options.refiner_loras])
        self._tasks = Tasks(pipeline, family.picture_pipeline if family else None)
        self._schedulers = Schedulers(pipeline, family.distilled_sigmas if family else ())
        self._always_tiles = bool(getattr(getattr(pipeline, "vae", None), "use_tiling", False))  # as MiniMax H3's does
        self._fixed_keywords = dict(family.keywords) if family else {}
        text_device, vae_device = (
            self._engine.open(name) if name else device for name in (options.text_device, options.vae_device)
        )
        networks = networks_of(pipeline, device, text_device, vae_device)
        for network in networks:  # most CPUs have no fast convolutions in half precision
            if network.role is StageRole.VAE and vae_device.is_host and not device.is_host:
                network.module.float()
        self._truncation, self._needs_whole_prompt = TruncationWatcher(pipeline), False
        length = (call_defaults(type(pipeline)) | self._fixed_keywords).get(_LENGTH)
        self._usual_length = length if isinstance(length, int) else None
        pipeline.progress_bar = self._progress_bar
        self._keyword_names, scale = keywords_and_scale(pipeline, self._schedulers)
        if family and family.defaults.scale is None:  # the model has no guidance, and would ignore these
            self._keyword_names.pop("scale", None), self._keyword_names.pop("negative_prompt", None)
        settings = {*self._keyword_names, *self._tasks.settings}
        capabilities = replace(
            capabilities_from(pipeline, self._schedulers, settings, networks),
            add_ons=capabilities_of(located).add_ons,
            edits_input=self._tasks.edits_input,
            needs_picture=self._tasks.needs_picture,
        )
        info = info_from(pipeline, located.path, capabilities, scale)
        if family:
            info = replace(info, family=family.label, defaults=family.defaults, refiner_loras=options.refiner_loras)
            refiner = options.refiner and short_name(options.refiner)
            info = replace(info, refiner=refiner, capabilities=replace(capabilities, title=family.label))
        self._info = replace(info, precision=self._precision("transformer", self._dtype))
        self._placer = NetworkPlacer(pipeline, runner, networks, release_network if family else None)
        tokens = info.factor**2, self._usual_length or _TYPICAL_LENGTH
        self._budget = DiffusersBudget(networks, device, options.max_memory, *tokens, releases_networks=bool(family))
        self._layout: Layout = {}
        self._packed_limit: int | None = None
        self._follow(plan or MemoryPlan())
        self.set_loras(options.loras)

    def _switch_model(self, options: ModelOptions) -> bool:
        if locate(options.ckpt, options.config).is_native:  # raise for a bad file while the old model is still there
            load_model(options, dict.fromkeys(("text", "unet", "vae"), self._engine.device))
        return False

    def _validate(self, request: Request, loras: set[LoraUse]) -> None:
        self._tasks.choose(request.settings, self._keywords(list(request.items), request.settings))

    def _batch_keys(self, request: Request) -> Sequence[Hashable]:
        return [(item.scale, item.negative_prompt) for item in request.items]

    def _draw(self, request: Request, indices: list[int], wanted: int) -> list[Image.Image]:
        items, settings = [request.items[index] for index in indices], request.settings
        if (made := self._run_uncut(items, settings)) is None:
            # Each prompt gets its own length, so that a long one doesn't change the others' pictures.
            return [picture for index in indices[:wanted] for picture in self._draw(request, [index], 1)]
        pictures = made[:wanted]
        if pictures[0].size != settings.size:
            raise InputError("this model can't make {}x{}; try {}x{}".format(*settings.size, *pictures[0].size))
        pictures = [with_kept_pixels(picture, settings) for picture in pictures]
        for picture in pictures:
            notes_of(picture).tiled_vae = self._is_tiled and not self._always_tiles
        return pictures

    @property
    def _is_tiled(self) -> bool:
        return bool(getattr(getattr(self._pipeline, "vae", None), "use_tiling", False))

    def _run_uncut(self, items: list[Item], settings: Settings) -> list[Image.Image] | None:
        """Run the pipeline with a sequence length that fits the whole prompt.

        Return None if the usual length is too short and the batch has different prompts.
        """
        keywords, usual = self._keywords(items, settings), self._usual_length
        self._needs_whole_prompt = settings.prompt_syntax != "plain"
        lost = 0
        if self._needs_whole_prompt and usual:  # Qwen-Image cuts the encoder's output, which no tokenizer sees
            lost = self._truncation.length([*keywords["prompt"], *keywords.get("negative_prompt", ())]) - usual
        length = usual
        # The first try uses the usual length, or the estimate above. The others add what the tokenizers cut off.
        for _ in range(3):
            if lost > 0:
                if len(set(keywords["prompt"])) > 1:
                    return None
                if length is None:
                    break
                keywords[_LENGTH] = length = math.ceil((length + lost) / _LENGTH_STEP) * _LENGTH_STEP
            try:
                return self._run(items, settings, *self._tasks.choose(settings, keywords))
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

    def _run(self, items: list[Item], settings: Settings, pipeline: Any, keywords: dict[str, Any]) -> list[Image.Image]:
        seeds = [int(item.seed) for item in items]
        keywords = keywords | {
            "generator": [torch.Generator().manual_seed(seed) for seed in seeds],
            "output_type": "pt",
        }
        self._schedulers.install(pipeline, settings, seeds)
        if settings.refiner_start is not None:
            pipeline.register_to_config(boundary_ratio=1 - settings.refiner_start)
        self._truncation.reset()
        try:
            with self._placer.running(self._layout):
                if makes_video(pipeline):
                    with keeping_latents(pipeline.vae) as latents:
                        audio = getattr(pipeline(**keywords), "audio", None)
                    return [finished_video(pipeline, latents, audio, settings, self._placer.call_vae)]
                made = pipeline(**keywords).images
        except ValueError as error:  # diffusers' input checks raise this
            if isinstance(error, SdgraphError):
                raise
            raise InputError(f"{type(pipeline).__name__} refuses this request: {error}") from error
        self._stop_if_cut()  # for a pipeline that has no progress bar
        levels = (255 * require_finite(made.cpu().float())).round().to(torch.uint8)
        return [Image.fromarray(one.permute(1, 2, 0).contiguous().numpy()) for one in levels]

    def _progress_bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> _ProgressBar:
        """The pipeline calls this as its progress bar, after it has encoded the prompts."""
        self._stop_if_cut()
        return _ProgressBar(self._engine.events, iterable, total)

    def _stop_if_cut(self) -> None:
        if self._needs_whole_prompt and self._truncation.lost_tokens():
            raise _PromptCutError

    def _keywords(self, items: list[Item], settings: Settings) -> dict[str, Any]:
        names, first = self._keyword_names, items[0]
        read = functools.partial(
            plain_words, syntax=settings.prompt_syntax, pipeline_title=self._info.capabilities.title
        )
        values = {name: value for name, value in vars(settings).items() if value != getattr(Settings, name)}
        values["steps"] = settings.steps
        if isinstance(settings.schedule, tuple):
            values["schedule"] = list(settings.schedule)
        if first.scale is not None:
            values["scale"] = first.scale
        if first.negative_prompt or ((first.scale or 0) > 1 and names.get("scale") == TRUE_SCALE):
            values["negative_prompt"] = [read(first.negative_prompt) or " "] * len(items)
        prompts = [read(str(item.prompt)) for item in items]
        keywords = {names[name]: value for name, value in values.items() if name in names}
        if first.scale == 1 and _NO_OTHER_GUIDANCE.keys() <= call_defaults(type(self._pipeline)).keys():
            keywords |= _NO_OTHER_GUIDANCE
        return {"prompt": prompts} | self._fixed_keywords | keywords

    def _apply_plan(self, plan: MemoryPlan) -> None:
        """The networks are moved later, in `_run`, where a lack of memory gets a remedy."""
        limit = plan.packed_limit if plan.packs_weights else 0
        if limit is not None and limit != self._packed_limit:
            self._engine.limit_prepacking(limit)
            self._packed_limit = limit
        self._tile(plan.tiles_vae or self._always_tiles)

    def _plan_for(self, request: Request) -> MemoryPlan:
        requested = self._requested_plan(request)
        if self._tasks.draws_singly(request.settings):
            requested = replace(requested, batch_limit=1)
        if frames := request.settings.frames:
            axis = time_axis_of(self._pipeline)
            self._budget.frames = axis.latents_for(frames), min(frames, axis.frames_at_once)
        plan, self._layout = self._budget.fit(requested, *request.settings.size, request.batch_size)
        self._plan = replace(self._plan, offloads=plan.offloads)  # so that this isn't tried again as a remedy
        if plan.tiles_vae and not (requested.tiles_vae or self._is_tiled):
            warn_of_tiling(self._options.max_memory)
        self._apply_plan(plan)
        return plan

    def _can_capture_in_background(self) -> bool:
        """A capture thread would read a streamed block's buffer after the next block has taken it."""
        return not self._plan.offloads and super()._can_capture_in_background()

    def _change_loras(self, loras: Sequence[LoraUse], **attributes: Any) -> None:
        self._placer.expect_writes()
        self._budget.forget_sizes()
        super()._change_loras(loras, **attributes)

    def _tile(self, tiles: bool) -> None:
        if can_tile(vae := getattr(self._pipeline, "vae", None)) and vae and vae.use_tiling != tiles:
            (vae.enable_tiling if tiles else vae.disable_tiling)()

    def _recover_from_overflow(self, stage: str) -> None:
        fix = "The model or a LoRA may be damaged" if self._dtype == torch.float32 else "Try --precision full"
        raise SdgraphError(
            f"the pipeline gave NaN or infinity in {self._info.precision}, so no picture was saved. {fix}"
        )


def _load(located: Located, options: ModelOptions, dtype: torch.dtype) -> Any:
    if located.transformer is None:
        return load_diffusers_pipeline(located.path, dtype)
    family, parts = family_of(located.transformer), options.companions(located.transformer)
    if options.models_dir:
        log.info("%s runs with %s", family.label, ", ".join(dict.fromkeys(str(part.path) for part in parts.values())))
    tokenizer = Path(options.tokenizer) if options.tokenizer else None
    return load_from_files(family, {"transformer": located.transformer, **parts}, tokenizer, dtype)


def _with_one_expert(pipeline: Any, name: str) -> Any:
    """Wan 2.2's pipeline with only this transformer. A LoRA for it then can't reach the other one."""
    if getattr(pipeline, "transformer_2", None) is None:
        return pipeline
    return type(pipeline)(**pipeline.components | {"transformer": getattr(pipeline, name), "transformer_2": None})


class _ProgressBar:
    """Replaces a pipeline's progress bar, and sends its updates as events."""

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

    def __enter__(self) -> _ProgressBar:
        return self

    def __exit__(self, *_: object) -> None: ...
