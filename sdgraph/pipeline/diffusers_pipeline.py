"""Runs SD3, FLUX and the like in diffusers' own pipelines, with captured networks, behind sdgraph's interface."""

from __future__ import annotations

import functools
import logging
import math
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from torch import Tensor

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.capabilities import DIFFUSERS, Capabilities, capabilities_of
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelInfo, ModelOptions, short_name
from sdgraph.api.prompt_editing import plain_words
from sdgraph.api.request import Item, Request, Settings
from sdgraph.formats.families import family_of
from sdgraph.formats.locate import Located, locate
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.formats.spec import Defaults
from sdgraph.host.memory_plan import STREAM_BLOCKS, MemoryPlan, StageRole
from sdgraph.models.diffusers_folder import load_diffusers_pipeline
from sdgraph.models.diffusers_loras import DiffusersLoras
from sdgraph.models.separate_files import load_from_files, release_network
from sdgraph.reporting.events import Events, StepsDone
from sdgraph.runtime.runner import GraphRunner
from sdgraph.sampling.schedule import beta_fractions

from .diffusers_budget import DiffusersBudget
from .loading import chosen_dtype, load_model
from .local_pipeline import LocalPipeline
from .memory_budget import warn_of_tiling
from .pixels import require_finite, with_kept_pixels
from .placement import Layout, Network, NetworkPlacer, networks_of
from .tasks import Tasks, call_defaults

log = logging.getLogger("sdgraph")

# diffusers' keyword for each of sdgraph's settings.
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
_TYPICAL_LENGTH = 512  # tokens, for the memory estimate of a pipeline that has no usual length
_UNCUT = {"truncation": False, "padding": False, "max_length": None, "return_tensors": None, "verbose": False}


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
        self._tasks = Tasks(pipeline, family.editing_pipeline if family else None)
        self._fixed_keywords = dict(family.keywords) if family else {}
        text_device, vae_device = (
            self._engine.open(name) if name else device for name in (options.text_device, options.vae_device)
        )
        networks = networks_of(pipeline, device, text_device, vae_device)
        for network in networks:  # most CPUs have no fast convolutions in half precision
            if network.role is StageRole.VAE and vae_device.is_host and not device.is_host:
                network.module.float()
        self._truncation, self._needs_whole_prompt = _TruncationWatcher(pipeline), False
        length = (call_defaults(type(pipeline)) | self._fixed_keywords).get(_LENGTH)
        self._usual_length = length if isinstance(length, int) else None
        pipeline.progress_bar = self._progress_bar
        self._keyword_names, scale = _keywords_and_scale(pipeline)
        if family and family.defaults.scale is None:  # the model has no guidance, and would ignore a scale
            del self._keyword_names["scale"]
        capabilities = _capabilities_of(pipeline, {*self._keyword_names, *self._tasks.settings}, networks)
        capabilities = replace(
            capabilities, add_ons=capabilities_of(located).add_ons, edits_input=self._tasks.edits_input
        )
        info = _info_of(pipeline, located.path, capabilities, scale)
        if family:
            capabilities = replace(capabilities, title=family.label)
            info = replace(info, family=family.label, defaults=family.defaults, capabilities=capabilities)
        self._info = replace(info, precision=self._precision("transformer", self._dtype))
        self._placer = NetworkPlacer(pipeline, runner, networks)
        tokens = info.factor**2, self._usual_length or _TYPICAL_LENGTH
        self._budget = DiffusersBudget(networks, device, options.max_memory, *tokens)
        self._layout: Layout = {}
        self._packed_limit: int | None = None
        self._loras = DiffusersLoras(pipeline)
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
        levels = (255 * require_finite(made[:wanted].cpu().float())).round().to(torch.uint8)
        pictures = [Image.fromarray(one.permute(1, 2, 0).contiguous().numpy()) for one in levels]
        if pictures[0].size != settings.size:
            raise InputError("this model can't make {}x{}; try {}x{}".format(*settings.size, *pictures[0].size))
        pictures = [with_kept_pixels(picture, settings) for picture in pictures]
        for picture in pictures:
            notes_of(picture).tiled_vae = bool(getattr(getattr(self._pipeline, "vae", None), "use_tiling", False))
        return pictures

    def _run_uncut(self, items: list[Item], settings: Settings) -> Tensor | None:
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
                return self._run(items, *self._tasks.choose(settings, keywords))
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

    def _run(self, items: list[Item], pipeline: Any, keywords: dict[str, Any]) -> Tensor:
        generators = [torch.Generator().manual_seed(int(item.seed)) for item in items]
        self._truncation.reset()
        try:
            with self._placer.running(self._layout):
                made = pipeline(generator=generators, output_type="pt", **keywords).images
        except ValueError as error:  # diffusers' input checks raise this
            if isinstance(error, SdgraphError):
                raise
            raise InputError(f"{type(pipeline).__name__} refuses this request: {error}") from error
        self._stop_if_cut()  # for a pipeline that has no progress bar
        return made

    def _progress_bar(self, iterable: Iterable[Any] | None = None, total: int | None = None) -> _ProgressBar:
        """The pipeline calls this as its progress bar, after it has encoded the prompts."""
        self._stop_if_cut()
        for name, network in self._pipeline.components.items() if self._family else ():
            if name.startswith("text_encoder") and network is not None:
                release_network(network)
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
        if settings.schedule is not None:
            values["schedule"] = _sigmas(settings.schedule, settings.step_count)
        if first.scale is not None:
            values["scale"] = first.scale
        if first.negative_prompt or (first.scale is not None and names.get("scale") == _TRUE_SCALE):
            values["negative_prompt"] = [read(first.negative_prompt) or " "] * len(items)
        prompts = [read(str(item.prompt)) for item in items]
        keywords = {names[name]: value for name, value in values.items() if name in names}
        return {"prompt": prompts} | self._fixed_keywords | keywords

    def _apply_plan(self, plan: MemoryPlan) -> None:
        """The networks are moved later, in `_run`, where a lack of memory gets a remedy."""
        limit = plan.packed_limit if plan.packs_weights else 0
        if limit is not None and limit != self._packed_limit:
            self._engine.limit_prepacking(limit)
            self._packed_limit = limit
        self._tile(plan.tiles_vae)

    def _plan_for(self, request: Request) -> MemoryPlan:
        requested = self._requested_plan(request)
        plan, self._layout = self._budget.fit(requested, *request.settings.size, request.batch_size)
        self._plan = replace(self._plan, offloads=plan.offloads)  # so that this isn't tried again as a remedy
        if plan.tiles_vae and not (requested.tiles_vae or self._pipeline.vae.use_tiling):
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
        if _can_tile(vae := getattr(self._pipeline, "vae", None)) and vae and vae.use_tiling != tiles:
            (vae.enable_tiling if tiles else vae.disable_tiling)()

    def _recover_from_overflow(self, stage: str) -> None:
        fix = "The model or a LoRA may be damaged" if self._dtype == torch.float32 else "Try --precision full"
        raise SdgraphError(
            f"the pipeline gave NaN or infinity in {self._info.precision}, so no picture was saved. {fix}"
        )


def _can_tile(vae: Any) -> bool:
    return hasattr(vae, "use_tiling") and hasattr(vae, "enable_tiling")


def _load(located: Located, options: ModelOptions, dtype: torch.dtype) -> Any:
    if located.transformer is None:
        return load_diffusers_pipeline(located.path, dtype)
    family, parts = family_of(located.transformer), options.companions(located.transformer)
    if options.models_dir:
        log.info("%s runs with %s", family.label, ", ".join(dict.fromkeys(str(part.path) for part in parts.values())))
    tokenizer = Path(options.tokenizer) if options.tokenizer else None
    return load_from_files(family, {"transformer": located.transformer, **parts}, tokenizer, dtype)


def _sigmas(schedule: str | tuple[float, ...], steps: int) -> list[float]:
    """The noise levels before the scheduler shifts them. Evenly spaced ones are ComfyUI's "simple" schedule."""
    if isinstance(schedule, tuple):
        return list(schedule)
    return list(beta_fractions(steps) if schedule == "beta" else np.linspace(1, 1 / steps, steps))


def _keywords_and_scale(pipeline: Any) -> tuple[dict[str, str], Any]:
    """Return the pipeline's keyword for each setting that it takes, and its default guidance scale."""
    defaults = call_defaults(type(pipeline))
    keywords = {ours: theirs for ours, theirs in _KEYWORDS.items() if theirs in defaults}
    scale = defaults.get("guidance_scale")
    if defaults.get(_TRUE_SCALE, 1) > 1:  # Qwen-Image uses guidance only if the request gives a scale
        keywords["scale"], scale = _TRUE_SCALE, None
    elif _TRUE_SCALE in defaults:  # FLUX takes the scale as an input of its network, and would ignore a negative prompt
        keywords.pop("negative_prompt", None)
    return keywords, scale


def _capabilities_of(pipeline: Any, settings: set[str], networks: list[Network]) -> Capabilities:
    scheduler = type(pipeline.scheduler).__name__
    tiling = ["tiled_vae"] if _can_tile(getattr(pipeline, "vae", None)) else []
    useless = set() if any(network.can_leave_device for network in networks) else {"offload", STREAM_BLOCKS}
    return replace(
        DIFFUSERS,
        title=f"diffusers' {type(pipeline).__name__}",
        settings=frozenset({"prompt_syntax", *settings, *tiling}),
        samplers=("euler",) if scheduler.endswith("EulerDiscreteScheduler") else (),
        scheduler=scheduler,
        schedules=("trailing", "beta") if scheduler.startswith("FlowMatch") and "schedule" in settings else (),
        memory_remedies=DIFFUSERS.memory_remedies - useless,
        stage_roles={stage: network.role for network in networks for stage in network.stages},
    )


def _info_of(pipeline: Any, path: Path, capabilities: Capabilities, scale: Any) -> ModelInfo:
    denoiser = getattr(pipeline, "transformer", None) or getattr(pipeline, "unet", None)
    config, factor = getattr(denoiser, "config", {}), getattr(pipeline, "vae_scale_factor", 1)
    latents = getattr(pipeline, "default_sample_size", None) or config.get("sample_size")
    size = call_defaults(type(pipeline))["height"] or (latents * factor if isinstance(latents, int) else 1024)
    patch = (
        2 if hasattr(pipeline, "_pack_latents") else config.get("patch_size") or min(config.get("all_patch_size", [1]))
    )
    factor *= patch if isinstance(patch, int) else 1
    channels = getattr(getattr(pipeline, "vae", None), "config", {}).get("latent_channels", 0)
    defaults = Defaults(size, scale, next(iter(capabilities.samplers), None))
    name, family = short_name(str(path)), type(pipeline).__name__
    return ModelInfo(name, family, defaults, factor, channels, capabilities=capabilities, path=str(path))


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


class _TruncationWatcher:
    """Notices when a pipeline's tokenizers cut a prompt short.

    Each pipeline has its own templates and limits, so this watches the calls that it makes to its tokenizers.
    """

    def __init__(self, pipeline: Any) -> None:
        from transformers import PreTrainedTokenizerBase

        parts = (getattr(part, "tokenizer", part) for part in pipeline.components.values())  # a processor holds one
        self._tokenizers = [part for part in parts if isinstance(part, PreTrainedTokenizerBase)]
        self._cut: dict[int, int] = {}  # for each tokenizer that was called, the most tokens that it cut
        for index, tokenizer in enumerate(self._tokenizers):
            self._watch(index, tokenizer)

    def reset(self) -> None:
        self._cut.clear()

    def lost_tokens(self) -> int:
        """How many tokens no encoder has seen since `reset`. It is 0 if T5 read a prompt that CLIP cut."""
        return min(self._cut.values(), default=0)

    def length(self, texts: Sequence[str]) -> int:
        """Count the longest text's tokens, without any template, with the tokenizer that needs fewest."""
        counts = (_longest(tokenizer(list(texts), **_UNCUT)) for tokenizer in self._tokenizers)
        return min(counts, default=0)

    def _watch(self, index: int, tokenizer: Any) -> None:
        kind, cut = type(tokenizer), self._cut

        def call(this: Any, *args: Any, **options: Any) -> Any:
            lost = 0
            if options.get("truncation"):
                limit = options.get("max_length") or this.model_max_length
                lost = _longest(kind.__call__(this, *args, **options | _UNCUT)) - limit
            cut[index] = max(cut.get(index, 0), lost)
            return kind.__call__(this, *args, **options)

        tokenizer.__class__ = type(kind.__name__, (kind,), {"__call__": call, "__module__": kind.__module__})


def _longest(encoded: Any) -> int:
    ids = encoded["input_ids"]
    return max(map(len, ids)) if ids and isinstance(ids[0], list) else len(ids)
