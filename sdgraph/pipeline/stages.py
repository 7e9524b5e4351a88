"""The stages of the Stable Diffusion pipeline: their declarations, their modules, and the object that runs them.

A stage is one network call that is captured as a graph. Its name appears in reports.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sdgraph.host.memory_plan import MemoryPlan, StageRole
from sdgraph.models import tokenizer
from sdgraph.models.model import Model
from sdgraph.reporting.events import StageEntered
from sdgraph.runtime.device import Device
from sdgraph.runtime.dispatch import Dispatcher
from sdgraph.runtime.engine import Engine
from sdgraph.runtime.module import WrapOptions
from sdgraph.runtime.policy import EAGER
from sdgraph.runtime.weights.weight import release_pages

from .step import Denoiser, ForecastStep, SamplerStep, attention_scope, step_check_inputs

TILE_LATENTS = 32  # the side of a VAE tile
_WITHOUT_CONTROLNETS = "unet_step without ControlNets"  # a second wrapper of the UNet; reports call it unet_step too


@dataclass(frozen=True)
class StageSpec:
    """How a stage is placed and captured. `WrapOptions` explains the fields that it shares."""

    role: StageRole
    part: str  # whose device it runs on: "text", "unet" or "vae"
    invariant_args: int = 0
    prepacks: bool = True
    check_inputs: Callable[..., list[tuple[Any, ...]]] | None = None
    has_weights: bool = True


_DENOISER = StageSpec(StageRole.DENOISER, "unet", invariant_args=1, check_inputs=step_check_inputs)
_TEXT_ENCODER = StageSpec(StageRole.TEXT_ENCODER, "text", prepacks=False)
STAGES = {
    "text_encoder": _TEXT_ENCODER,
    "refiner_text_encoder": _TEXT_ENCODER,
    "image_encoder": StageSpec(StageRole.PICTURE_ENCODER, "text", prepacks=False),
    "control_hint": StageSpec(StageRole.PICTURE_ENCODER, "unet"),
    "unet_step": _DENOISER,
    "refiner_step": _DENOISER,
    "forecast_step": StageSpec(StageRole.OTHER, "unet", invariant_args=1, has_weights=False),
    "vae_encode": StageSpec(StageRole.VAE, "vae"),
    "vae_decode": StageSpec(StageRole.VAE, "vae"),
}


class TextStage(nn.Module):
    """All of a model's text encoders. `Vocabulary.inserted` makes `inserted`; `at_end` is 1 at the end token."""

    def __init__(self, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def forward(
        self, tokens: list[Tensor], at_end: Tensor, inserted: list[tuple[Tensor, Tensor]] | None, layers: list[int]
    ) -> tuple[list[Tensor], Tensor | None]:
        results = [
            encoder(tokens[n], at_end, inserted[n] if inserted else None, layers[n])
            for n, encoder in enumerate(self.encoders)
        ]
        pooled = results[-1][1]
        return [context.float() for context, _ in results], None if pooled is None else pooled.float()


class PictureStage(nn.Module):
    """The encoders of the ControlNets' hints, or of the IP-Adapters' pictures."""

    def __init__(self, encoders: Sequence[nn.Module]) -> None:
        super().__init__()
        self.encoders = nn.ModuleList(encoders)

    def forward(self, pixels: Tensor, index: int) -> Tensor:
        return self.encoders[index](pixels.to(next(self.parameters()).dtype)).float()


class _VaeStage(nn.Module):
    def __init__(self, vae: Any) -> None:
        super().__init__()
        self.vae = vae
        self.slices_attention = False


class DecodeStage(_VaeStage):
    def forward(self, latents: Tensor) -> Tensor:
        with attention_scope(self.slices_attention):
            return self.vae.decode(latents.to(self.vae.decoder.conv_in.weight.dtype)).sample.float()


class EncodeStage(_VaeStage):
    def forward(self, pixels: Tensor) -> Tensor:
        """Return the posterior's mean and log-variance, joined along the channels."""
        with attention_scope(self.slices_attention):
            return self.vae.encode(pixels.to(self.vae.encoder.conv_in.weight.dtype)).latent_dist.parameters.float()


class Stages:
    """Moves each stage to its device and wraps it for capture when it is first used."""

    def __init__(self, model: Model, engine: Engine, devices: dict[str, Device], solves_on_host: bool) -> None:
        """`devices` has a device for each `StageSpec.part`."""
        self._model, self._engine, self.solves_on_host = model, engine, solves_on_host
        self._decoder, self._encoder = DecodeStage(model.vae), EncodeStage(model.vae)
        self._modules: dict[str, nn.Module] = {
            "forecast_step": ForecastStep(),
            "vae_decode": self._decoder,
            "vae_encode": self._encoder,
            "image_encoder": PictureStage([adapter.tokens for adapter in model.image_adapters]),
            "text_encoder": TextStage(model.text_encoders),
        }
        self._devices, self._denoisers = devices, dict[str, Denoiser]()
        self._wrapped: dict[str, Dispatcher] = {}
        self._on_device: set[str] = set()
        self._plan = MemoryPlan()
        self._is_offloading = threading.Event()  # the wrapped stages read this; a method would make a reference cycle
        self._banned_for_tiles: set[tuple[str, str]] = set()
        self.update_controlnets()
        self.update_refiner()

    def update_controlnets(self) -> None:
        """Use the model's present ControlNets. The step without ControlNets keeps its graphs."""
        self._replace("control_hint", PictureStage([net.hint_encoder for net in self._model.controlnets]))
        self._replace("unet_step", self._step("unet_step", self._model))

    def update_refiner(self) -> None:
        if refiner := self._model.refiner:
            self._replace("refiner_text_encoder", TextStage(refiner.text_encoders))
            self._replace("refiner_step", self._step("refiner_step", refiner))

    def _step(self, name: str, model: Model) -> nn.Module:
        controlnets = [] if name == _WITHOUT_CONTROLNETS else [net.network for net in model.controlnets]
        self._denoisers[name] = denoiser = Denoiser(model.unet, controlnets, [a.layers for a in model.image_adapters])
        denoiser.slices_attention = self._plan.slices_attention
        return (denoiser if self.solves_on_host else SamplerStep(denoiser)).eval()

    def _replace(self, name: str, module: nn.Module) -> None:
        if dispatcher := self._wrapped.pop(name, None):
            dispatcher.drop_programs()
        self._on_device.discard(name)
        self._modules[name] = module

    def device(self, name: str) -> Device:
        return self._devices[STAGES[name].part]

    def enter(self, name: str, has_hints: bool = False) -> Dispatcher:
        """Make a stage ready to run, and return its wrapped module."""
        self._engine.events.send(StageEntered(name))
        spec, module, device = STAGES[name], self._modules[name], self.device(name)
        if name not in self._on_device:
            if self._plan.offloads and spec.has_weights:
                self._offload()
            module.eval().to(device.weight_device)
            self._on_device.add(name)
        key = _WITHOUT_CONTROLNETS if name == "unet_step" and not has_hints else name
        if key not in self._wrapped:
            options = WrapOptions(
                is_private=True,
                invariant_args=spec.invariant_args,
                prepacks=spec.prepacks,
                check_inputs=spec.check_inputs,
                weights_move=self._is_offloading.is_set,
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
        """Return each text encoder's hidden states and the pooled vector, for one chunk of a prompt."""
        name = "refiner_text_encoder" if for_refiner else "text_encoder"
        model = self._model.refiner if for_refiner and self._model.refiner else self._model
        stage, upload = self.enter(name), self.device(name).upload
        tokens = [torch.tensor([tokenizer.frame(ids, encoder.padding)]) for encoder in model.text_encoders]
        at_end = torch.zeros(tokens[0].shape).index_fill(1, tokens[0].argmax(1), 1)
        inserted = inserted and [(upload(vectors), upload(others)) for vectors, others in inserted]
        layers = [encoder.layers_for(clip_skip) for encoder in model.text_encoders]
        contexts, pooled = stage([upload(framed) for framed in tokens], upload(at_end), inserted, layers)
        self._release_pages(name)
        return [context.cpu() for context in contexts], None if pooled is None else pooled.cpu()

    def run(self, name: str, tensor: Tensor, *arguments: int) -> Tensor:
        """Upload a CPU tensor, run a stage on it, and return the result on the CPU."""
        result = self.enter(name)(self.device(name).upload(tensor.contiguous()), *arguments).cpu()
        self._release_pages(name)
        return result

    def run_singly(self, name: str, batch: Tensor) -> Tensor:
        """Run one picture at a time. That already keeps a device busy, and one graph serves every batch size."""
        return torch.cat([self.run(name, single) for single in batch.split(1)])

    def _release_pages(self, name: str) -> None:
        """Give the memory-mapped weights of a stage that runs seldom back to the system, to make room for the UNet."""
        if not STAGES[name].prepacks and self.device(name).is_host:
            for weight in self._modules[name].parameters():
                release_pages(weight)

    def half_dtype(self, name: str) -> str | None:
        """Return the name of a stage's dtype, or None if it is float32."""
        dtype = next(self._modules[name].parameters()).dtype
        return None if dtype == torch.float32 else str(dtype).removeprefix("torch.")

    def widen(self, name: str) -> None:
        self._modules[name].float()

    def apply_plan(self, plan: MemoryPlan) -> None:
        before, self._plan = self._plan, plan
        (self._is_offloading.set if plan.offloads else self._is_offloading.clear)()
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
        # A tiled VAE runs eagerly, since a capture would unroll the loop over tiles into one huge graph.
        names = [name for name, spec in STAGES.items() if spec.role is StageRole.VAE]
        banned = {
            (name, backend)
            for name in names
            for backend in engine.fallback_chain(name, self.device(name))
            if backend != EAGER
        }
        self._banned_for_tiles = banned if tiles else set()
        engine.banned |= self._banned_for_tiles
        for name in names:
            self._wrapped.pop(name, None)

    def _offload(self) -> None:
        for module in self._modules.values():
            module.to("cpu")  # not `.cpu()`: Gaudi's bridge lets go of a parameter only in `to`
        for dispatcher in self._wrapped.values():
            dispatcher.module.changes.poll()  # sees the move, and drops the graphs that hold weights on the device
        for device in self._devices.values():
            device.release_memory()
        self._on_device.clear()
