"""`sdgraph.accelerate`: captures the networks of a user's own diffusers pipeline, in place."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Iterator
from typing import Any

from sdgraph._errors import InputError
from sdgraph.runtime.core.stage import inside_stage
from sdgraph.runtime.dispatch.runner import GraphRunner, dispatcher_of

log = logging.getLogger("sdgraph")

_MARK = "_sdgraph_patch"
_STAGE_NAMES = {"unet": "unet_step", "transformer": "transformer", "controlnet": "controlnet"}
# These edit weights through `.data` and can leave no other trace.
_WEIGHT_EDITORS = ("fuse_lora", "unfuse_lora")


def accelerate(pipeline: Any, *, device: Any = None, backend: str = "auto", strict: bool = False) -> GraphRunner:
    """Capture a diffusers pipeline's text encoders, denoiser, ControlNet and VAE. Returns their runner.

    Each network runs on the device that it is on; `device` is for those that keep weights on the
    CPU (lazy, xla, tt).
    """
    networks = list(_networks(pipeline))
    if not networks:
        raise InputError(
            f"accelerate takes a diffusers pipeline, not a {type(pipeline).__name__}; see GraphRunner.wrap"
        )
    runner = GraphRunner(device or pipeline.device, backend, strict)
    decelerate(pipeline)
    for name, module in networks:
        if "forward" in vars(module):
            log.warning("%s stays eager: its forward is already hooked, as CPU offloading does", name)
        else:
            _patch(module, "forward", _replayer(module, name, runner, follows_module=device is None))
    for method in _WEIGHT_EDITORS:
        if hasattr(pipeline, method):
            _patch(pipeline, method, _then(getattr(pipeline, method), runner.refresh))
    return runner


def decelerate(pipeline: Any) -> None:
    """Undo `accelerate`, and free its graphs."""
    patched = [(module, "forward") for _, module in _networks(pipeline)]
    for owner, name in [*patched, *((pipeline, method) for method in _WEIGHT_EDITORS)]:
        if release := getattr(vars(owner).get(name), _MARK, None):
            del vars(owner)[name]
            release()


def _networks(pipeline: Any) -> Iterator[tuple[str, Any]]:
    for name, component in getattr(pipeline, "components", {}).items():
        if not hasattr(component, "parameters"):
            continue
        if name == "vae":  # below the slicing, the tiling and the distribution object, which stay as they are
            yield from (("vae_decode", component.decoder), ("vae_encode", component.encoder))
        elif name.startswith(("text_encoder", *_STAGE_NAMES)):
            yield _STAGE_NAMES.get(name, name), component


def _patch(owner: Any, name: str, replacement: Callable[..., Any]) -> None:
    functools.update_wrapper(replacement, getattr(owner, name), updated=())
    vars(replacement).setdefault(_MARK, lambda: None)
    vars(owner)[name] = replacement


def _replayer(module: Any, name: str, runner: GraphRunner, follows_module: bool) -> Callable[..., Any]:
    original, wrapped = module.forward, dict[str, Any]()
    dispatcher = dispatcher_of(runner)

    def release() -> None:
        while wrapped:
            wrapped.popitem()[1].drop_programs()

    def forward(*args: Any, **kwargs: Any) -> Any:
        if inside_stage():
            return original(*args, **kwargs)
        place = str(next(module.parameters()).device) if follows_module else dispatcher.device.name
        if place not in wrapped:  # the first call, or the first after `.to(device)`
            release()
            device = dispatcher.device if place == dispatcher.device.name else dispatcher.open(place)
            wrapped[place] = dispatcher.wrap(original, name, device=device, pack=not name.startswith("text_encoder"))
        return wrapped[place](*args, **kwargs)

    vars(forward)[_MARK] = release
    return forward


def _then(method: Callable[..., Any], afterwards: Callable[[], None]) -> Callable[..., Any]:
    def call(*args: Any, **kwargs: Any) -> Any:
        try:
            return method(*args, **kwargs)
        finally:
            afterwards()

    return call
