"""Puts each network of one of diffusers' own pipelines on its device. `diffusers_budget.py` decides how."""

from __future__ import annotations

import contextlib
import functools
import gc
import logging
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_all_only, tree_map_only

from sdgraph.host.memory_plan import StageRole
from sdgraph.reporting.events import StageEntered
from sdgraph.runtime.blocks.finding import find_blocks
from sdgraph.runtime.device import Device
from sdgraph.runtime.module import WrapOptions
from sdgraph.runtime.runner import GraphRunner, engine_of
from sdgraph.runtime.streaming import BlockStreamer, pin_weights, stream_blocks

from .accelerate import attach, decelerate, is_usual, wrap_options

log = logging.getLogger("sdgraph")

_ROLES = {  # by the start of a component's name
    "transformer": StageRole.DENOISER,
    "unet": StageRole.DENOISER,
    "text_encoder": StageRole.TEXT_ENCODER,
    "image_encoder": StageRole.PICTURE_ENCODER,
    "connectors": StageRole.TEXT_ENCODER,
    "vae": StageRole.VAE,
}


@dataclass(frozen=True)
class Residency:
    """Which of a network's weights are on its device, and when."""

    is_offloaded: bool = False  # the network leaves the device when another one runs
    streamed: tuple[int, ...] = ()  # indices into `Network.blocks()`; each is on the device only while it runs


Layout = Mapping[str, Residency]  # by the component's name


@dataclass(frozen=True)
class Network:
    name: str  # as in `pipeline.components`
    module: nn.Module
    role: StageRole
    device: Device

    @property
    def stages(self) -> tuple[str, ...]:
        """The names that `attach` gives to its stages."""
        if self.role is StageRole.VAE:
            return f"{self.name}_decode", f"{self.name}_encode", self.name
        return ("unet_step" if self.name == "unet" else self.name,)

    @property
    def can_leave_device(self) -> bool:
        return self.device.weight_device.type != "cpu"

    def blocks(self) -> list[nn.Module]:
        """The blocks that can be streamed. That leaves out any which shares a weight with the rest of the network."""
        uses, found = _weight_uses(self.module), [] if self.role is StageRole.VAE else find_blocks(self.module)
        return [block for block in found if all(uses[key] == count for key, count in _weight_uses(block).items())]


def networks_of(pipeline: Any, device: Device, text_device: Device, vae_device: Device) -> list[Network]:
    devices = {StageRole.TEXT_ENCODER: text_device, StageRole.PICTURE_ENCODER: text_device, StageRole.VAE: vae_device}
    networks = []
    for name, part in pipeline.components.items():
        if isinstance(part, nn.Module) and next(part.parameters(), None) is not None:
            role = next((role for start, role in _ROLES.items() if name.startswith(start)), StageRole.OTHER)
            networks.append(Network(name, part, role, devices.get(role, device)))
    return networks


class NetworkPlacer:
    """Moves the networks as a layout says, and has them captured in the way that suits it. They start on the host."""

    def __init__(
        self,
        pipeline: Any,
        runner: GraphRunner,
        networks: list[Network],
        release: Callable[[nn.Module], None] | None = None,
    ) -> None:
        """`release` is called with a network when another one starts to run, to free its memory on the host."""
        self._release, self._running = release, networks[0]
        self._pipeline, self._runner, self._engine, self._networks = pipeline, runner, engine_of(runner), networks
        self._layout: Layout = {}  # empty until a layout is wholly in effect
        self._streamers: dict[str, BlockStreamer] = {}
        self._borrower: Network | None = None  # the offloaded network that may have weights on its device
        # diffusers would look at the weights to find the device for its latents, and they may all be on the host.
        kind, home = type(pipeline), self._engine.device.weight_device
        members = {"device": home, "_execution_device": home, "__module__": kind.__module__}
        pipeline.__class__ = type(kind.__name__, (kind,), members)
        for network in networks:
            self._intercept(network)

    @contextlib.contextmanager
    def running(self, layout: Layout) -> Iterator[None]:
        """The pipeline is called inside this."""
        self._settle()  # Ctrl-C may have cut the last call's clean-up short
        if layout != self._layout or not all(streamer.is_current() for streamer in self._streamers.values()):
            self._arrange(layout)
        try:
            yield
        except BaseException:
            with contextlib.suppress(Exception):  # a broken device must not hide the error that broke it
                self._settle()
            raise
        self._settle()

    def expect_writes(self) -> None:
        """Call this before changing the networks' weights or layers."""
        self._settle()
        for streamer in self._streamers.values():
            streamer.expect_writes()

    def _settle(self) -> None:
        self._offload()
        for streamer in self._streamers.values():
            streamer.settle()

    def _arrange(self, layout: Layout) -> None:
        self._layout, had_layout = {}, bool(self._layout)
        decelerate(self._pipeline)  # its graphs hold the weights that are about to leave
        for name in list(self._streamers):
            self._stop_streaming(name)
        if had_layout:
            gc.collect()  # a stage and its blocks refer to each other
        movable = [(network, layout[network.name]) for network in self._networks if network.can_leave_device]
        for network, residency in movable:
            blocks = _streamed_blocks(network, residency)
            for module in [network.module] if residency.is_offloaded else blocks:
                module.to("cpu")
            pin_weights(blocks, network.device)
            if blocks:
                log.info(
                    "%s streams %d of its %d blocks to the device", network.name, len(blocks), len(network.blocks())
                )
        for network, residency in movable:
            network.device.release_memory()
            if not residency.is_offloaded:
                self._load(network, residency)
        options = {
            stage: self._options(network, stage, layout[network.name])
            for network in self._networks
            for stage in network.stages
        }
        attach(self._pipeline, self._runner, is_usual, options=lambda stage: options.get(stage) or wrap_options(stage))
        self._layout = layout

    def _options(self, network: Network, stage: str, residency: Residency) -> WrapOptions:
        device, streams = network.device, bool(residency.streamed)
        # Only a GPU's device graphs read weights in place. Other backends would checksum a streamed block at each call.
        is_recorded = device.placement.has_addresses and self._engine.fallback_chain(stage, device)[0] == device.kind
        moves = residency.is_offloaded or (streams and not is_recorded)
        return replace(
            wrap_options(stage), device_name=device.name, weights_move=lambda: moves, streams_blocks=lambda: streams
        )

    def _load(self, network: Network, residency: Residency) -> None:
        self._engine.events.send(StageEntered(network.stages[0]))  # so that a lack of memory gets this stage's remedies
        blocks = _streamed_blocks(network, residency)
        with _detached(blocks, network.module):
            network.module.to(network.device.weight_device)
        if blocks:
            self._streamers[network.name] = stream_blocks(blocks, network.device, repeats=not residency.is_offloaded)
            self._streamers[network.name].install()

    def _offload(self) -> None:
        if network := self._borrower:
            self._stop_streaming(network.name)
            network.module.to("cpu")
            self._borrower = None

    def _stop_streaming(self, name: str) -> None:
        if name in self._streamers:
            self._streamers[name].close()
            del self._streamers[name]

    def _intercept(self, network: Network) -> None:
        """A pipeline calls a VAE's `encode` and `decode`, and any other network itself. The graphs lie inside those."""
        module = network.module
        if network.role is not StageRole.VAE:
            module.register_forward_pre_hook(lambda _, *arguments: self._enter(network, arguments), with_kwargs=True)
            module.register_forward_hook(lambda _, args, result: self._result(network, result))
            return
        for name in filter(functools.partial(hasattr, module), ("encode", "decode")):
            vars(module)[name] = functools.partial(self._call_vae, network, getattr(module, name))

    def call_vae(self, method: Callable[..., Any], *args: Any) -> Any:
        """Run a function that uses the VAE's layers, with the VAE and the arguments on its device."""
        return self._call_vae(next(network for network in self._networks if network.name == "vae"), method, *args)

    def _call_vae(self, network: Network, method: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        args, kwargs = self._enter(network, (args, kwargs))
        if network.device is not self._engine.device:  # then it may have another type than the latents
            args = tree_map_only(Tensor, lambda tensor: tensor.to(next(network.module.parameters()).dtype), args)
        return method(*args, **kwargs)

    def _enter(self, network: Network, arguments: Any) -> Any:
        """Make a network ready to run, and return its arguments on its device."""
        residency, before, self._running = self._layout.get(network.name, Residency()), self._running, network
        if self._release and before is not network:
            self._release(before.module)
        if network is not self._borrower:
            self._offload()
            if residency.is_offloaded:
                self._borrower = network
                self._load(network, residency)
        is_with_latents = residency == Residency() and network.device is self._engine.device
        return arguments if is_with_latents else _moved(arguments, network.device.weight_device)

    def _result(self, network: Network, result: Any) -> Any:
        return result if network.device is self._engine.device else _moved(result, self._engine.device.weight_device)


def _streamed_blocks(network: Network, residency: Residency) -> list[nn.Module]:
    return list(map(network.blocks().__getitem__, residency.streamed)) if residency.streamed else []


def _weight_uses(module: nn.Module) -> Counter[int]:
    """Count the attributes under which each weight can be reached, by the weight's id."""
    named = (*module.named_parameters(remove_duplicate=False), *module.named_buffers(remove_duplicate=False))
    return Counter(id(weight) for _, weight in named)


@contextlib.contextmanager
def _detached(blocks: list[nn.Module], root: nn.Module) -> Iterator[None]:
    """Inside this, `root.to(...)` doesn't reach these blocks."""
    slots = [(part._modules, name, child) for part in root.modules() for name, child in part._modules.items()]
    slots = [slot for slot in slots if slot[2] in blocks]
    try:
        for children, name, _ in slots:
            children[name] = None
        yield
    finally:
        for children, name, block in slots:
            children[name] = block


def _moved(values: Any, device: torch.device) -> Any:
    """The containers are rebuilt only if a tensor has to move, since a network may write to a list that it is given."""
    is_there = tree_all_only(Tensor, lambda tensor: tensor.device == device, values)
    return values if is_there else tree_map_only(Tensor, lambda tensor: tensor.to(device), values)
