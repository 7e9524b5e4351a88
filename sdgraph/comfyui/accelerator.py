"""One network's GraphRunner, and the hooks that keep ComfyUI in charge of the memory that the runner holds.

A ModelPatcher is ComfyUI's handle on a network. It loads and unloads the weights, and merges LoRAs into them. Nodes
clone the patcher, and all the clones share the one network.
"""

import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any

import comfy.model_management
import torch
from comfy.patcher_extension import CallbacksMP

import sdgraph

from .status import Status

KEY = "sdgraph"  # of the wrappers and callbacks that are added to a patcher

_COMFYUI_PACKAGES = ("comfy", "comfy_kitchen", "comfy_aimdo")
_GGUF_LAYER = "GGMLLayer"  # a class of ComfyUI-GGUF, whose package is named after the folder that it was cloned to

# By the patcher that a loader node made. A workflow's other patchers come and go, and the traces should outlive them.
_by_loader: weakref.WeakKeyDictionary[Any, dict[str, "Accelerator"]] = weakref.WeakKeyDictionary()


class Accelerator:
    def __init__(self, network: torch.nn.Module, name: str, device: torch.device, precision: str) -> None:
        sdgraph.trust(*filter(sys.modules.__contains__, (*_COMFYUI_PACKAGES, *_gguf_packages(network))))
        is_mixed = precision == "auto" and device.type == "cpu"
        self.network, self.runner = network, sdgraph.GraphRunner(device, precision="mixed" if is_mixed else "full")
        self.status = Status(self.runner)
        cancel = comfy.model_management.throw_exception_if_processing_interrupted
        # `call(function, *args)` calls the function, and the network's blocks are captured while that runs.
        self.call = self.runner.wrap(_call, name, blocks_of=network, before_block=cancel)
        self._loaded_by: int | None = None  # the id of the patcher that has loaded the network
        self._weights_id: object = None  # that patcher's `patches_uuid`, which changes with its LoRAs
        self._is_requested = False  # ComfyUI is about to load the network through an accelerated patcher

    def attach(self, patcher: Any) -> None:
        """The patcher's clones inherit these callbacks."""
        callbacks = {
            CallbacksMP.ON_CLONE: lambda _, clone: self._add_memory_methods(clone),
            CallbacksMP.ON_DETACH: self._on_detach,
        }
        for kind, callback in callbacks.items():
            patcher.remove_callbacks_with_key(kind, KEY)
            patcher.add_callback_with_key(kind, KEY, callback)
        self._add_memory_methods(patcher)

    def _add_memory_methods(self, patcher: Any) -> None:
        """Override four of the patcher's methods, for which ComfyUI has no callbacks.

        They refer to the patcher weakly, because ComfyUI reports a patcher in a reference cycle as a leak.
        """
        for method in (self.model_patches_models, self.partially_load, self.partially_unload, self.loaded_size):
            setattr(patcher, method.__name__, functools.partial(method, weakref.ref(patcher)))

    def model_patches_models(self, reference: Callable[[], Any]) -> Any:
        """The result is left as it is. ComfyUI calls this before it loads a patcher, so the call announces a load."""
        self._is_requested, patcher = True, reference()
        return type(patcher).model_patches_models(patcher)

    def partially_load(
        self, reference: Callable[[], Any], device_to: Any, extra_memory: float = 0, **kwargs: Any
    ) -> Any:
        """ComfyUI calls this before each use of the network, whether or not the weights are loaded already."""
        self._is_requested, patcher = False, reference()
        # `backup` has the original weights while LoRAs are merged into the network.
        drops_merged_weights = bool(patcher.backup) and self._weights_id != patcher.patches_uuid
        if drops_merged_weights or extra_memory < 0:  # a negative amount makes ComfyUI move weights off the device
            self.runner.release()
        loaded = type(patcher).partially_load(patcher, device_to, extra_memory, **kwargs)
        saves_memory = patcher.model.model_lowvram or any(map(_is_quantized, self.network.parameters()))
        self._loaded_by, self._weights_id = id(patcher), patcher.patches_uuid
        self.runner.max_packed_bytes = 0 if saves_memory else None
        return loaded

    def partially_unload(
        self, reference: Callable[[], Any], device_to: Any, memory_to_free: int = 0, **kwargs: Any
    ) -> int:
        """Release the graphs first, since they keep alive the weights that they read. Return the bytes freed."""
        patcher, freed = reference(), self._packed_bytes()
        self.runner.release()
        if freed and memory_to_free <= freed:
            return freed
        return freed + type(patcher).partially_unload(patcher, device_to, memory_to_free - freed, **kwargs)

    def loaded_size(self, reference: Callable[[], Any]) -> int:
        patcher = reference()
        return type(patcher).loaded_size(patcher) + (self._packed_bytes() if self._loaded_by == id(patcher) else 0)

    def _on_detach(self, patcher: Any, unpatches_weights: bool) -> None:
        """Release if the network is unloaded, or if a patcher without the node is about to take it over.

        Two other calls are ignored: ComfyUI detaches the loaded patcher before it loads an accelerated one, even the
        same one, and it detaches any patcher that is garbage collected.
        """
        if unpatches_weights or (self._loaded_by == id(patcher) and not self._is_requested):
            self._loaded_by = None
            self.runner.release()

    def _packed_bytes(self) -> int:
        """The memory of the copies of weights that sdgraph has prepacked for its kernels."""
        return self.runner.report()["packed_bytes"]


def accelerator_for(patcher: Any, network: torch.nn.Module, name: str, precision: str) -> Accelerator:
    """Attach an accelerator to a patcher. It is the one that an earlier run of the node made, if that still fits."""
    loader = patcher
    while loader.parent is not None:
        loader = loader.parent
    known = _by_loader.setdefault(loader, {})
    key = f"{patcher.load_device} {precision}"
    if key not in known or known[key].network is not network:
        known[key] = Accelerator(network, name, patcher.load_device, precision)
    known[key].attach(patcher)
    return known[key]


def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    return function(*args, **kwargs)


def _is_quantized(weight: torch.Tensor) -> bool:
    """fp8 weights have one byte for each value. ComfyUI and ComfyUI-GGUF keep other formats in tensor subclasses."""
    return weight.element_size() == 1 or type(weight) is not torch.nn.Parameter


def _gguf_packages(network: torch.nn.Module) -> set[str]:
    classes = (base for kind in set(map(type, network.modules())) for base in kind.__mro__)
    return {kind.__module__.partition(".")[0] for kind in classes if kind.__name__ == _GGUF_LAYER}
