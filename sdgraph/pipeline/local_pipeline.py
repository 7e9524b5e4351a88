"""The base class of a pipeline in this process.

It sorts a request into batches by their LoRAs, and retries a batch that overflows or runs out of memory.
"""

from __future__ import annotations

import abc
import contextlib
import gc
import threading
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol

import torch
from PIL import Image

from sdgraph._errors import InputError, SdgraphError
from sdgraph.api.frontend import Frontend
from sdgraph.api.notes import notes_of
from sdgraph.api.options import ModelOptions, checked_loras
from sdgraph.api.prompt_tags import lora_tags
from sdgraph.api.request import Request
from sdgraph.api.upscale_settings import UpscaleSettings
from sdgraph.diagnosis.matcher import diagnose_error, is_out_of_memory
from sdgraph.formats.lora_folder import LoraFolders, LoraUse
from sdgraph.host.input_files import LoadedFiles, confirm, content_hash
from sdgraph.host.logs import collecting_warnings
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.reporting.events import Event, PlanChanged, Progress, StageEntered, StepsDone, following_steps
from sdgraph.reporting.report import fallback_entry, summarise
from sdgraph.runtime.policy import EAGER
from sdgraph.runtime.runner import GraphRunner, engine_of

from .pixels import NotFiniteError
from .upscaling import Upscalers

_INT16 = "int16"


class LoraSet(Protocol):
    def set(self, loras: Sequence[LoraUse]) -> None:
        """Make these the only LoRAs. After an exception, the weights may be partly changed."""

    def snapshot(self) -> Callable[[], None]:
        """Return a function that brings back the present LoRAs. It can be called again if it is interrupted."""


class LocalPipeline(Frontend):
    """A subclass sets `_loras`, and `_info` with its `Capabilities`, and calls `_follow` when it is built."""

    _loras: LoraSet

    def __init__(self, options: ModelOptions, runner: GraphRunner) -> None:
        self.runner, self._options = runner, options
        self._engine = engine_of(runner)
        self._engine.device.softmax_flavor = options.softmax_flavor
        self._lock = threading.RLock()
        self._files = LoadedFiles(options.files())
        self._lora_hashes: dict[str, str] = {}  # of the LoRAs from `set_loras`, by path
        # The LoRAs that are applied only for a request, such as those in a prompt's tags, and their hashes.
        self._request_loras: tuple[Sequence[LoraUse], dict[str, str]] | None = None
        self._stage, self._upscalers = "loading", Upscalers(runner)
        self._repair: Callable[[], None] | None = None  # set for as long as the weights may be half changed

    def set_loras(self, loras: Iterable[Any]) -> list[str]:
        with self._steady_weights():
            checked = checked_loras(loras)
            hashes = {str(path): content_hash(path) for path, _ in checked}
            info = replace(self._info, loras=tuple((str(path), strength) for path, strength in checked))
            uses = [LoraUse.of(*lora) for lora in checked]
            self._change_loras(uses, _info=info, _lora_hashes=hashes, _request_loras=((), {}))
            return []

    def load_weights(self, ckpt: Any, config: Any = None) -> None:
        if not self._info.capabilities.swaps_weights:
            raise InputError(f"{self._info.capabilities.title} can't swap weights; use sdgraph.load")
        self._swap_checkpoint(ckpt, config)

    def _swap_checkpoint(self, ckpt: Any, config: Any) -> None:
        """A pipeline that declares `swaps_weights` overrides this."""
        raise NotImplementedError

    @contextlib.contextmanager
    def _steady_weights(self) -> Iterator[None]:
        with self._lock:
            self._finish_repair()
            yield

    def _change_weights(self, change: Callable[[], None], repair: Callable[[], None]) -> None:
        """Run `change`. If it doesn't finish, run `repair`, which must make the weights consistent from any point.

        The repair is tried at once. If that is interrupted too, it runs again before the weights are next used.
        """
        self._repair = repair
        try:
            change()
            self._repair = None
        except BaseException:
            with contextlib.suppress(Exception):
                self._finish_repair()
            raise

    def _finish_repair(self) -> None:
        if self._repair:
            self._repair()
            self._repair = None

    def _change_loras(self, loras: Sequence[LoraUse], **attributes: Any) -> None:
        """Apply these LoRAs and set the attributes that describe them, or do neither."""
        restore, before = self._loras.snapshot(), {name: getattr(self, name) for name in attributes}

        def change() -> None:
            self._loras.set(loras)
            vars(self).update(attributes)

        def roll_back() -> None:
            restore()
            vars(self).update(before)

        self._change_weights(change, roll_back)

    def close(self) -> None:
        with self._engine.device.lock:
            self._engine.programs.close_all()

    @abc.abstractmethod
    def _switch_model(self, options: ModelOptions) -> bool:
        """Switch to the model and add-ons in `options`. Return whether that was done in index.

        After False, the caller must replace this pipeline. If a file is bad, this raises and nothing changes.
        """

    @abc.abstractmethod
    def _validate(self, request: Request, loras: set[LoraUse]) -> None:
        """Without drawing, raise the error that a bad prompt or a bad one of these LoRAs would cause."""

    @abc.abstractmethod
    def _draw(self, request: Request, indices: list[int], wanted: int) -> list[Image.Image]:
        """Run the items at these indices as one batch. Return the first `wanted` pictures; the rest are padding."""

    @abc.abstractmethod
    def _apply_plan(self, plan: MemoryPlan) -> None:
        """Put a memory plan into effect."""

    @abc.abstractmethod
    def _recover_from_overflow(self, stage: str) -> None:
        """After this stage gave NaN or infinity, prepare another attempt, such as one in float32; or raise."""

    @abc.abstractmethod
    def _plan_for(self, request: Request) -> MemoryPlan:
        """Put the memory plan for this request into effect, and return it."""

    def _requested_plan(self, request: Request) -> MemoryPlan:
        return replace(self._plan, tiles_vae=True) if request.settings.tiled_vae else self._plan

    @abc.abstractmethod
    def _batch_keys(self, request: Request) -> Sequence[Hashable]:
        """Return a key for each picture. Pictures share a batch only if their keys and their LoRAs are equal."""

    def _precision(self, stage: str, dtype: torch.dtype) -> str:
        """Name the denoiser's dtype, and the type that it multiplies in if that differs: `float16`, `mixed int16`."""
        device = self._engine.device
        products = device.coarse_products(dtype) if self._engine.fallback_chain(stage, device)[0] == "fx" else None
        name = str(dtype).removeprefix("torch.")
        return f"{'mixed' if dtype == torch.float32 else name} {products}" if products else name

    @property
    def _tensor_type(self) -> str:
        return str(self._info.precision).split()[0].replace("mixed", "float32")

    def _note_arithmetic(self, pictures: list[Image.Image], arithmetics: set[tuple[str, str]]) -> None:
        """Record how the denoiser really ran, since a fallback or a missing graph changes the rounding."""
        used = {arithmetic for stage, arithmetic in arithmetics if self._info.capabilities.is_denoiser(stage)}
        for notes in map(notes_of, pictures if used else ()):
            # A stage that overflowed in half precision has been moved to float32.
            notes.precision = (
                self._info.precision if _INT16 in used else "float32" if "float32" in used else self._tensor_type
            )
            notes.ran_eagerly = EAGER in used and notes.precision != "float32"

    def _apply_request_loras(self, request_loras: Sequence[LoraUse]) -> dict[str, str]:
        """Apply a request's LoRAs on top of those from `set_loras`, and return the request's LoRAs' hashes."""
        hashes = {str(lora.path): content_hash(lora.path) for lora in request_loras}
        if (request_loras, hashes) != self._request_loras:
            confirm(self._lora_hashes, {path: content_hash(Path(path)) for path in self._lora_hashes})
            self._change_loras(
                [*(LoraUse.of(*lora) for lora in self._info.loras), *request_loras],
                _request_loras=(request_loras, hashes),
            )
        return hashes

    def _follow(self, plan: MemoryPlan) -> None:
        self._plan = plan
        self._engine.events.send(PlanChanged(plan))
        self._apply_plan(plan)

    def _find_fault(self, requests: Sequence[Request]) -> tuple[int, str] | None:
        """Return the index of the first request that can't be drawn, and the reason."""
        validated: set[Path] = set()
        for index, request in enumerate(requests):
            try:
                request = request.resolved(self._info)
                loras = {
                    lora
                    for request_loras, _ in self._groups(request)
                    for lora in request_loras
                    if lora.path not in validated
                }
                self._validate(request, loras)
            except InputError as error:
                return index, str(error)
            validated |= {lora.path for lora in loras}
        return None

    def _render(self, request: Request, progress: Progress | None) -> list[Image.Image]:
        self._engine.device.follow_fork()
        listening = self._engine.events.listening
        with self._steady_weights(), listening(following_steps(progress)), listening(self._note_stage):
            request = request.resolved(self._info)
            if isinstance(request.settings, UpscaleSettings):
                return [self._upscale(request.settings)]
            try:
                self._files.check()
                with collecting_warnings() as warnings:
                    pictures = self._draw_all(request)
            finally:
                # This raises if a file has changed, which would also be the cause of any error above.
                loaded = self._files.hashes() | self._lora_hashes
        for picture in pictures:
            notes_of(picture).loaded, notes_of(picture).warnings = loaded, warnings
        return pictures

    def _upscale(self, settings: UpscaleSettings) -> Image.Image:
        def progress(done: int, total: int) -> None:
            self._engine.events.send(StepsDone(done, total))

        assert settings.init_image is not None
        with self._engine.drawing_batch(waits_for_graphs=True, keeps_backends=False):
            picture = self._upscalers.enlarge(settings.init_image, settings.size, settings.upscaler, progress)
        notes_of(picture).loaded = self._files.hashes()
        return picture

    @torch.inference_mode(False)
    @torch.no_grad()
    def _draw_all(self, request: Request) -> list[Image.Image]:
        pictures: dict[int, Image.Image] = {}
        for (request_loras, _), indices in self._groups(request).items():
            hashes = self._apply_request_loras(request_loras)
            while remaining := [index for index in indices if index not in pictures]:
                limit = self._plan_for(request).batch_limit
                made = self._try_batch(request, remaining[:limit], min(request.batch_size, limit))
                pictures |= zip(remaining, made, strict=False)
            for index in indices:
                notes_of(pictures[index]).named |= hashes
        return [pictures[index] for index in range(len(request.items))]

    def _note_stage(self, event: Event) -> None:
        if isinstance(event, StageEntered):
            self._stage = event.stage

    def _groups(self, request: Request) -> dict[tuple[tuple[LoraUse, ...], Hashable], list[int]]:
        """Return the pictures' indices, grouped by their LoRAs and their batch key."""
        groups = defaultdict[Any, list[int]](list)
        syntax, keys = request.settings.prompt_syntax, self._batch_keys(request)
        for index, item in enumerate(request.items):
            request_loras = tuple(LoraUse.of(*lora) for lora in request.loras)
            if any(markup := item.markup(syntax)):
                folders = LoraFolders.around(Path(self._info.path), self._options.lora_dir)
                request_loras += lora_tags(*markup, folders, lenient=syntax == "a1111")
            groups[request_loras, keys[index]].append(index)
        return groups

    def _can_capture_in_background(self) -> bool:
        """Eager mode can't multiply in int16, and would draw a different picture. On a CPU, waiting is faster too."""
        return _INT16 not in str(self._info.precision)

    def _try_batch(self, request: Request, indices: list[int], batch: int) -> list[Image.Image]:
        """Draw one batch. After an overflow or a lack of memory, apply a remedy and return no pictures."""
        device = self._engine.device
        must_wait = self._engine.config.mode == "background" and not self._can_capture_in_background()
        waits, is_half = request.waits_for_graphs or must_wait, self._tensor_type != "float32"
        try:
            with self._engine.drawing_batch(waits_for_graphs=waits, keeps_backends=is_half) as arithmetics:
                pictures = self._draw(request, indices + indices[-1:] * (batch - len(indices)), len(indices))
            self._note_arithmetic(pictures, arithmetics)
            return pictures
        except NotFiniteError:
            self._recover_from_overflow(self._stage)
        except Exception as error:
            if "more than 1 value per channel" in str(error):
                raise InputError("{}x{} is too small for this model".format(*request.settings.size)) from error
            if isinstance(error, SdgraphError) or not is_out_of_memory(error):
                raise
            remedy = self._info.capabilities.next_memory_plan(self._plan, self._stage, batch, device.is_host)
            if remedy is None:
                raise
            cause = diagnose_error(error, phase="replay", device=device.kind)
            entry = fallback_entry(self._stage, "", "this memory plan", remedy[1], summarise(error), cause)
            self._engine.fallbacks.note(entry, error)
            self._follow(remedy[0])
        gc.collect()
        device.release_memory()
        return []
