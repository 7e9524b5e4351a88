"""A model's stages, placed on their devices and wrapped by one runner."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models import tokenizer
from sdgraph.models.model import Model
from sdgraph.reporting.events import StageEntered
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.pages import release_pages
from sdgraph.runtime.dispatch.dispatcher import Dispatcher
from sdgraph.runtime.dispatch.stage_runner import StageRunner
from sdgraph.runtime.rungs import EAGER

from .stage_modules import DecodeStage, EncodeStage, TextStage
from .step import Denoiser, ForecastStep, SamplerStep
from .step_probes import step_probes

TILE_LATENTS = 32


class Stages:
    def __init__(self, model: Model, dispatcher: Dispatcher, devices: dict[str, Device], solves_on_host: bool) -> None:
        """`devices` has `text`, `unet` and `vae`."""
        self._model, self._dispatcher, self.solves_on_host = model, dispatcher, solves_on_host
        self._denoiser = Denoiser(model.unet)
        self._decoder, self._encoder = DecodeStage(model.vae), EncodeStage(model.vae)
        self._modules: dict[str, tuple[nn.Module, Device]] = {
            "text_encoder": (TextStage(model.text_encoders), devices["text"]),
            "unet_step": (self._denoiser if solves_on_host else SamplerStep(self._denoiser), devices["unet"]),
            "forecast_step": (ForecastStep(), devices["unet"]),
            "vae_decode": (self._decoder, devices["vae"]),
            "vae_encode": (self._encoder, devices["vae"]),
        }
        self._wrapped: dict[str, StageRunner] = {}
        self._placed: set[str] = set()
        self._plan = MemoryPlan()
        self._banned_for_tiles: set[tuple[str, str]] = set()
        self.current = "loading"

    def device(self, name: str) -> Device:
        return self._modules[name][1]

    def enter(self, name: str) -> StageRunner:
        """Make a stage ready to run, and return its wrapped module."""
        self.current = name
        self._dispatcher.events.send(StageEntered(name))
        module, device = self._modules[name]
        if name not in self._placed:
            if self._plan.offloads and name != "forecast_step":
                self._offload()
            module.eval().to(device.home)
            self._placed.add(name)
        if name not in self._wrapped:
            self._wrapped[name] = self._dispatcher.wrap(
                module,
                name,
                device=device,
                held=int(name.endswith("_step")),
                pack=name != "text_encoder",  # it runs too seldom to pay for a packed copy of its weights
                probes=step_probes if name == "unet_step" else None,
            )
        return self._wrapped[name]

    def encode_text(self, ids: list[int]) -> tuple[list[Tensor], Tensor | None]:
        stage, upload = self.enter("text_encoder"), self.device("text_encoder").upload
        tokens = [torch.tensor([tokenizer.frame(ids, encoder.padding)]) for encoder in self._model.text_encoders]
        at_end = torch.zeros(tokens[0].shape).index_fill(1, tokens[0].argmax(1), 1)
        contexts, pooled = stage([upload(row) for row in tokens], upload(at_end))
        if self.device("text_encoder").is_host:  # they aren't packed, and the UNet can use the room
            for weight in self._modules["text_encoder"][0].parameters():
                release_pages(weight)
        return [context.cpu() for context in contexts], None if pooled is None else pooled.cpu()

    def run_singly(self, name: str, batch: Tensor) -> Tensor:
        """One picture fills a device, and one graph then serves every batch size."""
        stage, upload = self.enter(name), self.device(name).upload
        results = []
        for single in batch.split(1):
            self._dispatcher.events.send(StageEntered(name))
            results.append(stage(upload(single.contiguous())).cpu())
        return torch.cat(results)

    def narrow_type(self, name: str) -> str | None:
        """The name of a stage's type, unless that is float32."""
        dtype = next(self._modules[name][0].parameters()).dtype
        return None if dtype == torch.float32 else str(dtype).removeprefix("torch.")

    def widen(self, name: str) -> None:
        self._modules[name][0].float()

    def follow(self, plan: MemoryPlan) -> None:
        before, self._plan = self._plan, plan
        limit = plan.packed_limit if plan.packs_weights else 0
        if limit is not None and (plan.packs_weights, plan.packed_limit) != (before.packs_weights, before.packed_limit):
            self._dispatcher.limit_packing(limit)
        for module in (self._denoiser, self._decoder, self._encoder):
            module.slices_attention = plan.slices_attention
        if plan.tiles_vae != before.tiles_vae:
            self._tile(plan.tiles_vae)
        if plan.offloads and not before.offloads:
            self._offload()

    def _tile(self, tiles: bool) -> None:
        vae, dispatcher = self._model.vae, self._dispatcher
        vae.tile_latent_min_size = TILE_LATENTS
        vae.tile_sample_min_size = TILE_LATENTS * self._model.spec.vae.factor
        vae.use_tiling = tiles
        dispatcher.banned -= self._banned_for_tiles
        # Captured, the tile loop would unroll into one huge graph.
        names = ("vae_decode", "vae_encode")
        rungs = {(name, rung) for name in names for rung in dispatcher.rungs(name, self.device(name)) if rung != EAGER}
        self._banned_for_tiles = rungs if tiles else set()
        dispatcher.banned |= self._banned_for_tiles
        for name in names:
            self._wrapped.pop(name, None)

    def _offload(self) -> None:
        for name, (module, device) in self._modules.items():
            module.to("cpu")  # not `.cpu()`: Gaudi's bridge lets go of a parameter only in `to`
            if name in self._wrapped:
                self._wrapped[name].source.follow_changes()  # lets go of the graphs, and of the weights on the device
            device.release_memory()
        self._placed.clear()
