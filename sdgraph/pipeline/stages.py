"""A model's stages, placed on their devices and wrapped by one runner."""

from __future__ import annotations

import torch
from torch import Tensor, nn

from sdgraph.host.memory_plan import DENOISERS, MemoryPlan
from sdgraph.models import tokenizer
from sdgraph.models.model import Model
from sdgraph.reporting.events import StageEntered
from sdgraph.runtime.device import Device
from sdgraph.runtime.dispatch import Dispatcher
from sdgraph.runtime.engine import Engine
from sdgraph.runtime.module import WrapOptions
from sdgraph.runtime.policy import EAGER
from sdgraph.runtime.weights.weight import release_pages

from .stage_modules import DecodeStage, EncodeStage, PictureStage, TextStage
from .step import Denoiser, ForecastStep, SamplerStep
from .step_probes import step_probes

TILE_LATENTS = 32
_WITHOUT_CONTROLNETS = "unet_step without ControlNets"  # a second wrapper of the UNet; reports call it unet_step too


class Stages:
    def __init__(self, model: Model, engine: Engine, devices: dict[str, Device], solves_on_host: bool) -> None:
        """`devices` has `text`, `unet` and `vae`."""
        self._model, self._engine, self.solves_on_host = model, engine, solves_on_host
        self._decoder, self._encoder = DecodeStage(model.vae), EncodeStage(model.vae)
        self._modules: dict[str, tuple[nn.Module, Device]] = {
            "forecast_step": (ForecastStep(), devices["unet"]),
            "vae_decode": (self._decoder, devices["vae"]),
            "vae_encode": (self._encoder, devices["vae"]),
            "image_encoder": (PictureStage([adapter.tokens for adapter in model.image_adapters]), devices["text"]),
            "text_encoder": (TextStage(model.text_encoders), devices["text"]),
        }
        self._devices, self._denoisers = devices, dict[str, Denoiser]()
        self._wrapped: dict[str, Dispatcher] = {}
        self._placed: set[str] = set()
        self._plan = MemoryPlan()
        self._banned_for_tiles: set[tuple[str, str]] = set()
        self.follow_controlnets()
        self.follow_refiner()

    def follow_controlnets(self) -> None:
        """Only the step with ControlNets is captured again. The step without them keeps its graphs."""
        hint_encoders = PictureStage([net.hint_encoder for net in self._model.controlnets])
        self._replace("control_hint", hint_encoders, "unet")
        self._replace("unet_step", self._step("unet_step", self._model), "unet")

    def follow_refiner(self) -> None:
        if refiner := self._model.refiner:
            self._replace("refiner_text_encoder", TextStage(refiner.text_encoders), "text")
            self._replace("refiner_step", self._step("refiner_step", refiner), "unet")

    def _step(self, name: str, model: Model) -> nn.Module:
        controlnets = [] if name == _WITHOUT_CONTROLNETS else [net.network for net in model.controlnets]
        self._denoisers[name] = denoiser = Denoiser(model.unet, controlnets, [a.layers for a in model.image_adapters])
        denoiser.slices_attention = self._plan.slices_attention
        return (denoiser if self.solves_on_host else SamplerStep(denoiser)).eval()

    def _replace(self, name: str, module: nn.Module, part: str) -> None:
        if runner := self._wrapped.pop(name, None):
            runner.drop_programs()
        self._placed.discard(name)
        self._modules[name] = module, self._devices[part]

    def device(self, name: str) -> Device:
        return self._modules[name][1]

    def enter(self, name: str, has_hints: bool = False) -> Dispatcher:
        """Make a stage ready to run, and return its wrapped module."""
        self._engine.events.send(StageEntered(name))
        module, device = self._modules[name]
        if name not in self._placed:
            if self._plan.offloads and name != "forecast_step":
                self._offload()
            module.eval().to(device.weight_device)
            self._placed.add(name)
        key = _WITHOUT_CONTROLNETS if name == "unet_step" and not has_hints else name
        if key not in self._wrapped:
            options = WrapOptions(
                is_private=True,
                invariant_args=int(name.endswith("_step")),
                prepacks=not name.endswith("_encoder"),
                check_inputs=step_probes if name in DENOISERS else None,
            )
            target = module if key == name else self._step(key, self._model)
            self._wrapped[key] = Dispatcher(self._engine, target, name, options, device)
        return self._wrapped[key]

    def encode_text(
        self,
        ids: list[int],
        inserted: list[tuple[Tensor, Tensor]] | None = None,
        for_refiner: bool = False,
        clip_skip: int | None = None,
    ) -> tuple[list[Tensor], Tensor | None]:
        name = "refiner_text_encoder" if for_refiner else "text_encoder"
        model = self._model.refiner if for_refiner and self._model.refiner else self._model
        stage, upload = self.enter(name), self.device(name).upload
        tokens = [torch.tensor([tokenizer.frame(ids, encoder.padding)]) for encoder in model.text_encoders]
        at_end = torch.zeros(tokens[0].shape).index_fill(1, tokens[0].argmax(1), 1)
        inserted = inserted and [(upload(vectors), upload(others)) for vectors, others in inserted]
        layers = [encoder.layers_for(clip_skip) for encoder in model.text_encoders]
        contexts, pooled = stage([upload(row) for row in tokens], upload(at_end), inserted, layers)
        self._release_pages(name)
        return [context.cpu() for context in contexts], None if pooled is None else pooled.cpu()

    def run(self, name: str, tensor: Tensor, *arguments: int) -> Tensor:
        """From the host to the host."""
        result = self.enter(name)(self.device(name).upload(tensor.contiguous()), *arguments).cpu()
        self._release_pages(name)
        return result

    def run_singly(self, name: str, batch: Tensor) -> Tensor:
        """One picture fills a device, and one graph then serves every batch size."""
        return torch.cat([self.run(name, single) for single in batch.split(1)])

    def _release_pages(self, name: str) -> None:
        module, device = self._modules[name]
        if name.endswith("_encoder") and device.is_host:  # they aren't packed, and the UNet can use the room
            for weight in module.parameters():
                release_pages(weight)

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
            self._engine.limit_prepacking(limit)
        for denoiser in self._denoisers.values():
            denoiser.slices_attention = plan.slices_attention
        self._decoder.slices_attention = self._encoder.slices_attention = plan.slices_attention
        if plan.tiles_vae != before.tiles_vae:
            self._tile(plan.tiles_vae)
        if plan.offloads and not before.offloads:
            self._offload()

    def _tile(self, tiles: bool) -> None:
        vae, engine = self._model.vae, self._engine
        vae.tile_latent_min_size = TILE_LATENTS
        vae.tile_sample_min_size = TILE_LATENTS * self._model.spec.vae.factor
        vae.use_tiling = tiles
        engine.banned -= self._banned_for_tiles
        # Captured, the tile loop would unroll into one huge graph.
        names = ("vae_decode", "vae_encode")
        rungs = {
            (name, rung) for name in names for rung in engine.fallback_chain(name, self.device(name)) if rung != EAGER
        }
        self._banned_for_tiles = rungs if tiles else set()
        engine.banned |= self._banned_for_tiles
        for name in names:
            self._wrapped.pop(name, None)

    def _offload(self) -> None:
        for module, _ in self._modules.values():
            module.to("cpu")  # not `.cpu()`: Gaudi's bridge lets go of a parameter only in `to`
        for runner in self._wrapped.values():
            runner.module.changes.poll()  # drops the graphs, and the weights on the device
        for device in self._devices.values():
            device.release_memory()
        self._placed.clear()
