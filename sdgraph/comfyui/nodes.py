"""The "sdgraph Accelerate" nodes, for a MODEL, a VAE, a CLIP and a CONTROL_NET.

Each node returns a copy of its input with a clone of the input's ModelPatcher, and adds its hooks to that clone only.
So a workflow without the node runs as stock ComfyUI does.
"""

import copy
import functools
import logging
from collections.abc import Callable
from typing import Any

import comfy.ldm.modules.attention
from comfy.patcher_extension import WrappersMP

import sdgraph

from .accelerator import KEY, Accelerator, accelerator_for
from .status import show

_CHUNKED_ATTENTION = ("attention_sub_quad", "attention_split")
_TORCH_COMPILE = "torch.compile"  # the key of TorchCompileModel's wrapper


class _Node:
    """ComfyUI reads the attributes in capitals. A subclass sets the first two, and defines `_accelerate`."""

    RETURN_TYPES: tuple[str]
    DESCRIPTION: str
    CATEGORY, FUNCTION = "sdgraph", "run"

    @classmethod
    def INPUT_TYPES(cls) -> dict[str, Any]:
        tooltip = "On a CPU, auto multiplies float32 in 16 bits wherever a check allows it. full never does."
        return {
            "required": {cls.RETURN_TYPES[0].lower(): cls.RETURN_TYPES},
            "optional": {"precision": (["auto", "full"], {"default": "auto", "tooltip": tooltip})},
            "hidden": {"unique_id": "UNIQUE_ID"},
        }

    def run(self, precision: str = "auto", unique_id: str | None = None, **inputs: Any) -> tuple[Any]:
        (given,) = inputs.values()
        try:
            return (self._accelerate(given, precision, unique_id),)
        except sdgraph.SdgraphError as error:  # such as a device that sdgraph doesn't know
            show(f"Not accelerated: {error}", unique_id, logging.WARNING)
            return (given,)

    def _accelerate(self, given: Any, precision: str, node_id: str | None) -> Any:
        raise NotImplementedError


class AccelerateModel(_Node):
    RETURN_TYPES = ("MODEL",)
    DESCRIPTION = "Captures the diffusion model's blocks as graphs, and replays them at every step."

    def _accelerate(self, given: Any, precision: str, node_id: str | None) -> Any:
        patcher = _clone(given)
        accelerator = accelerator_for(patcher, patcher.get_model_object("diffusion_model"), "model", precision)
        wrappers = {
            WrappersMP.APPLY_MODEL: functools.partial(_apply_model, accelerator),
            WrappersMP.OUTER_SAMPLE: functools.partial(_sample, accelerator, node_id),
        }
        for kind, wrapper in wrappers.items():
            patcher.remove_wrappers_with_key(kind, KEY)
            patcher.add_wrapper_with_key(kind, KEY, wrapper)
        if patcher.load_device.type == "cpu":
            patcher.model_options["transformer_options"].setdefault("optimized_attention_override", fused_attention)
        return patcher


class AccelerateVAE(_Node):
    RETURN_TYPES = ("VAE",)
    DESCRIPTION = "Captures the VAE's layers as graphs, for decoding and for encoding."

    def _accelerate(self, given: Any, precision: str, node_id: str | None) -> Any:
        vae = copy.copy(given)
        vae.patcher = _patched(given.patcher, ("decode", "encode"), "vae", precision, node_id)
        vae.first_stage_model = vae.patcher.model
        return vae


class AccelerateCLIP(_Node):
    RETURN_TYPES = ("CLIP",)
    DESCRIPTION = "Captures the text encoders' layers as graphs."

    def _accelerate(self, given: Any, precision: str, node_id: str | None) -> Any:
        clip = given.clone()
        clip.patcher = _patched(given.patcher, ("encode_token_weights",), "clip", precision, node_id)
        clip.cond_stage_model = clip.patcher.model
        return clip


class AccelerateControlNet(_Node):
    RETURN_TYPES = ("CONTROL_NET",)
    DESCRIPTION = "Captures the ControlNet's blocks as graphs, and replays them at every step."

    def _accelerate(self, given: Any, precision: str, node_id: str | None) -> Any:
        if getattr(given, "control_model_wrapped", None) is None:
            raise sdgraph.InputError(
                f"this node takes a full ControlNet, and a {type(given).__name__} has no model of that kind"
            )
        control = given.copy()
        control.previous_controlnet = given.previous_controlnet  # `copy` leaves it out
        control.control_model_wrapped = _patched(
            given.control_model_wrapped, ("forward",), "control_net", precision, node_id
        )
        control.control_model = control.control_model_wrapped.model
        return control


def fused_attention(chosen: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run PyTorch's attention in place of ComfyUI's `chosen` function, if that one works in chunks of matrix products.

    sdgraph's CPU kernel takes the place of PyTorch's operator.
    """
    is_chunked = getattr(chosen, "__name__", "") in _CHUNKED_ATTENTION
    return (comfy.ldm.modules.attention.attention_pytorch if is_chunked else chosen)(*args, **kwargs)


def _apply_model(accelerator: Accelerator, executor: Any, *args: Any, **kwargs: Any) -> Any:
    """`executor` runs the wrappers of other nodes, and then the model."""
    base = executor.class_obj
    # With several cards, each has its own copy of the model. TorchCompileModel would compile sdgraph's own code.
    is_compiled = base.current_patcher and base.current_patcher.get_wrappers(WrappersMP.APPLY_MODEL, _TORCH_COMPILE)
    if base.diffusion_model is not accelerator.network or is_compiled:
        return executor(*args, **kwargs)
    return accelerator.call(executor, *args, **kwargs)


def _sample(accelerator: Accelerator, node_id: str | None, executor: Any, *args: Any, **kwargs: Any) -> Any:
    result = executor(*args, **kwargs)
    accelerator.status.show(node_id)
    return result


def _patched(original: Any, methods: tuple[str, ...], name: str, precision: str, node_id: str | None) -> Any:
    """Return a clone of a patcher. While it is the loaded one, these methods of its network run under sdgraph."""
    patcher = _clone(original)
    accelerator = accelerator_for(patcher, patcher.model, name, precision)
    for method in filter(functools.partial(hasattr, patcher.model), methods):
        inner = patcher.get_model_object(method)
        if getattr(inner, "func", None) is _call_method:  # an earlier Accelerate node has wrapped the method
            _, _, inner = inner.args
        patcher.add_object_patch(method, functools.partial(_call_method, accelerator, node_id, inner))
    return patcher


def _call_method(accelerator: Accelerator, node_id: str | None, method: Any, /, *args: Any, **kwargs: Any) -> Any:
    result = accelerator.call(method, *args, **kwargs)
    accelerator.status.show(node_id)
    return result


def _clone(patcher: Any) -> Any:
    """ComfyUI's dynamic VRAM pages weights in while a layer runs, which no graph can repeat.

    To do without it, ComfyUI loads the model again, with the loader that `cached_patcher_init` holds.
    """
    if not patcher.is_dynamic():
        return patcher.clone()
    if patcher.cached_patcher_init is None:
        raise sdgraph.InputError("its loader supports only dynamic VRAM; start ComfyUI with --disable-dynamic-vram")
    return patcher.clone(disable_dynamic=True)


NODE_CLASS_MAPPINGS = {
    "SdgraphAccelerate": AccelerateModel,
    "SdgraphAccelerateVAE": AccelerateVAE,
    "SdgraphAccelerateCLIP": AccelerateCLIP,
    "SdgraphAccelerateControlNet": AccelerateControlNet,
}
NODE_DISPLAY_NAME_MAPPINGS = {
    "SdgraphAccelerate": "sdgraph Accelerate",
    "SdgraphAccelerateVAE": "sdgraph Accelerate VAE",
    "SdgraphAccelerateCLIP": "sdgraph Accelerate CLIP",
    "SdgraphAccelerateControlNet": "sdgraph Accelerate ControlNet",
}
