"""`sdgraph.accelerate`: captures the networks of a user's own diffusers pipeline, in place."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from sdgraph._errors import InputError
from sdgraph.runtime.module import WrapOptions
from sdgraph.runtime.runner import GraphRunner, engine_of

from .patches import Around, Patch, Replayer

_STATE = "_sdgraph_acceleration"
# These run too seldom to pay for prepacked weights.
_RUN_ONCE = ("text_encoder", "text_conditioner", "image_encoder", "connectors")
_USUAL_COMPONENTS = (*_RUN_ONCE, "unet", "transformer", "controlnet", "vae", "audio_vae", "vocoder")
# These edit weights through `.data` and can leave no other trace.
_WEIGHT_EDITORS = ("fuse_lora", "unfuse_lora")
# A pipeline's own `__call__` can't be patched, but each calls one of these before its denoiser.
_FIRST_STEPS = ("check_inputs", "progress_bar")
_REGISTER = "register_components"  # a modular pipeline has no such methods, and gets every network through this one


def accelerate(
    pipeline: Any,
    *,
    device: Any = None,
    backend: str = "auto",
    strict: bool = False,
    capture: str = "blocking",
    precision: str = "full",
    components: Iterable[str] | None = None,
    max_graphs: int = 32,
) -> GraphRunner:
    """Capture a diffusers pipeline's text encoders, denoiser, ControlNet and VAE. Returns their runner.

    `components` names others instead, as `pipeline.components` does. Each network runs on the device that it is on;
    `device` is for those that keep weights on the CPU (lazy, xla, tt).
    """
    names = _checked_names(pipeline, components)
    runner = GraphRunner(device or _execution_device(pipeline), backend, strict, max_graphs, capture, precision)
    attach(pipeline, runner, names, follows_modules=device is None)
    return runner


def is_usual(name: str) -> bool:
    return name.startswith(_USUAL_COMPONENTS)


def wrap_options(stage: str) -> WrapOptions:
    return WrapOptions(prepacks=not stage.startswith(_RUN_ONCE))


def attach(
    pipeline: Any,
    runner: GraphRunner,
    names: Callable[[str], bool],
    follows_modules: bool = False,
    options: Callable[[str], WrapOptions] = wrap_options,
) -> None:
    """Patch the components whose names pass `names`. `options` gives each stage's options, from its name."""
    engine_of(runner).configure(always_throttles=True)
    decelerate(pipeline)
    vars(pipeline)[_STATE] = _Acceleration(pipeline, names, runner, follows_modules, options)


def decelerate(pipeline: Any) -> None:
    """Undo `accelerate`, and free its graphs."""
    if acceleration := getattr(pipeline, "__dict__", {}).pop(_STATE, None):
        acceleration.undo()
    for _, _, module in _networks(pipeline, lambda name: True):  # another pipeline may share it
        if patch := Replayer.of(module):
            patch.undo()


class _Acceleration:
    """Each patch belongs to what it patches, so a network that is replaced can be freed."""

    def __init__(
        self,
        pipeline: Any,
        names: Callable[[str], bool],
        runner: GraphRunner,
        follows_modules: bool,
        options: Callable[[str], WrapOptions],
    ) -> None:
        self._options = options
        self._pipeline, self._names, self._runner, self._follows_modules = pipeline, names, runner, follows_modules
        self._replayers: weakref.WeakKeyDictionary[Any, weakref.ref[Patch] | None] = weakref.WeakKeyDictionary()
        self._methods = [
            *(Around(pipeline, name, after=runner.refresh) for name in _WEIGHT_EDITORS if hasattr(pipeline, name)),
            *(Around(pipeline, name, before=self.follow) for name in _FIRST_STEPS if hasattr(pipeline, name)),
        ]
        if hasattr(pipeline, _REGISTER):
            self._methods.append(Around(pipeline, _REGISTER, after=self.follow))
        self.follow()

    def follow(self) -> None:
        """Patch the networks that the pipeline has now, and no others."""
        networks = {module: (name, part) for name, part, module in _networks(self._pipeline, self._names)}
        for module in set(self._replayers) - set(networks):
            self._release(module)
        for module, (name, component) in networks.items():
            if module not in self._replayers:
                self._replayers[module] = None
                if Replayer.of(module) is None:
                    options, engine = self._options(name), engine_of(self._runner)
                    self._replayers[module] = weakref.ref(
                        Replayer(module, component, name, engine, options, self._follows_modules)
                    )

    def undo(self) -> None:
        for module in list(self._replayers):
            self._release(module)
        for patch in self._methods:
            patch.undo()

    def _release(self, module: Any) -> None:
        reference = self._replayers.pop(module, None)
        if patch := reference and reference():
            patch.undo()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(None), ()  # a copy of the pipeline is an unpatched one


def _execution_device(pipeline: Any) -> Any:
    """With offloading, the pipeline's `device` is where the weights wait, and may be `meta`."""
    return getattr(pipeline, "_execution_device", None) or pipeline.device


def _checked_names(pipeline: Any, components: Iterable[str] | None) -> Callable[[str], bool]:
    has_networks = any(_networks(pipeline, is_usual if components is None else lambda name: True))
    if not (has_networks or hasattr(pipeline, _REGISTER)):  # a modular pipeline may load its networks later
        raise InputError(
            f"accelerate takes a diffusers pipeline, not a {type(pipeline).__name__}; see GraphRunner.wrap"
        )
    if components is None:
        return is_usual
    wanted = list(components) if isinstance(components, Iterable) and not isinstance(components, str) else [components]
    known = [name for name, part in pipeline.components.items() if part is None or hasattr(part, "parameters")]
    if strangers := [name for name in wanted if name not in known]:
        raise InputError(f"this pipeline has no network named {strangers[0]!r:.80}; choose from {', '.join(known)}")
    return wanted.__contains__


def _networks(pipeline: Any, is_wanted: Callable[[str], bool]) -> Iterator[tuple[str, Any, Any]]:
    """Yield each stage's name, the pipeline's component, and the module whose `forward` is captured."""
    for name, component in getattr(pipeline, "components", {}).items():
        if not (hasattr(component, "parameters") and is_wanted(name)):
            continue
        if hasattr(component, "decode") and hasattr(component, "decoder"):
            # The VAE's slicing, its tiling and its distribution object are outside these two, and stay as they are.
            halves = ((f"{name}_{job}", getattr(component, f"{job}r", None)) for job in ("decode", "encode"))
            yield from ((stage, component, half) for stage, half in halves if hasattr(half, "parameters"))
        else:
            yield "unet_step" if name == "unet" else name, component, component
            # MiniMax H3 calls its language model without the head. A call of the whole model includes this one.
            if hasattr(component, "lm_head") and hasattr(body := getattr(component, "model", None), "parameters"):
                yield name, component, body
