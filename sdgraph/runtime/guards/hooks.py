"""What sdgraph knows about the hooks of diffusers, accelerate and transformers.

diffusers and accelerate hook a module by giving it a `forward` attribute, which calls the original `forward` from
somewhere else. sdgraph captures that original, and leaves the hooks around it to run as Python.
"""

import itertools
import types
from typing import Any

import torch
from torch import nn

from .slots import Slot, cell_slots

# These attributes of a module only lead to its class's `forward`. They don't change what that computes.
OUTER_ATTRIBUTES = frozenset({"forward", "_old_forward", "_hf_hook", "_diffusers_hook", "_compiled_call_impl"})
_CASTING = "layerwise_casting"  # these are names in diffusers' registry
_MOVE_WEIGHTS = ("group_offloading", _CASTING)
_OUTPUT_RECORDERS = "transformers.utils.output_capturing"  # its hooks write to a list that a ContextVar holds


def forward_slots(module: nn.Module) -> list[Slot]:
    """The slots in which hooks may keep the `forward` that they have replaced, with the module's own slot first."""
    own = vars(module)
    slots = [Slot(own, "forward"), Slot(own, "_old_forward")]
    for reference in getattr(own.get("_diffusers_hook"), "_fn_refs", ()):
        slots += [Slot(vars(reference), "forward"), Slot(vars(reference), "original_forward")]
    if isinstance(own.get("forward"), types.FunctionType):
        slots += [slot for _, slot in cell_slots(own["forward"])]
    return slots


def is_own_forward(value: Any, module: nn.Module) -> bool:
    return isinstance(value, types.MethodType) and value.__self__ is module and value.__func__ is type(module).forward


def moves_weights(module: nn.Module) -> bool:
    """Whether a hook on this module gives its weights other storage around each call, as offloading does."""
    own = vars(module)
    if "_diffusers_hook" in own and any(name in own["_diffusers_hook"].hooks for name in _MOVE_WEIGHTS):
        return True
    return "_hf_hook" in own and any(map(_offloads, _accelerate_hooks(module)))


def casts_weights(layers: list[dict[str, Any]]) -> bool:
    """Whether one of the modules with these attributes has diffusers' hook for weights that are stored in fp8."""
    registries = filter(None, map(dict.get, layers, itertools.repeat("_diffusers_hook")))
    return any(_CASTING in registry.hooks for registry in registries)


def for_clone(function: Any) -> Any:
    """Return the function that a clone of a module has in place of this one.

    Layerwise casting overwrites a layer's weights with wider ones before its call, and narrows them again afterwards.
    A clone only borrows the wider ones, so that the cast is an operator of its graph.
    """
    is_casting = function.__module__ == "diffusers.hooks.layerwise_casting"
    return _WITHOUT_WRITES.get(function.__qualname__, function) if is_casting else function


def _cast_weights(hook: Any, module: nn.Module, *args: Any, **kwargs: Any) -> Any:
    tables = [table for layer in module.modules() for table in (layer._parameters, layer._buffers)]
    slots = [Slot(table, name) for table in tables for name in table if table[name] is not None]
    hook.stored = [(slot, slot.get()) for slot in slots if slot.get().is_floating_point()]
    for slot, weight in hook.stored:
        slot.set(weight.to(hook.compute_dtype))
    return args, kwargs


def _restore_weights(hook: Any, module: nn.Module, output: Any) -> Any:
    for slot, weight in vars(hook).pop("stored"):
        slot.set(weight)
    return output


_WITHOUT_WRITES = {
    "LayerwiseCastingHook.pre_forward": _cast_weights,
    "LayerwiseCastingHook.post_forward": _restore_weights,
}


def execution_device(module: nn.Module) -> torch.device | None:
    """The device that offloading hooks run this module on, or None if it has no such hook."""
    if group := getattr(_diffusers_hooks(module).get("group_offloading"), "group", None):
        return torch.device(group.onload_device)
    devices = (getattr(hook, "execution_device", None) for hook in _accelerate_hooks(module))
    return next((torch.device(device) for device in devices if device is not None), None)


def uncapturable_hook(module: nn.Module, is_inside_block: bool) -> str | None:
    """Name a hook of this module that has a state of its own, so that no graph can contain it."""
    for name, hook in _diffusers_hooks(module).items():
        if name == _CASTING and is_inside_block:
            continue  # see `for_clone`
        if name in _MOVE_WEIGHTS or getattr(hook, "_is_stateful", False):
            return type(hook).__name__
    if hooks := _accelerate_hooks(module):
        return type(hooks[-1]).__name__
    if is_inside_block and any(
        getattr(hook, "__module__", "") == _OUTPUT_RECORDERS for hook in module._forward_hooks.values()
    ):
        return "transformers' output recorder"
    return "torch.compile" if vars(module).get("_compiled_call_impl") else None


def _diffusers_hooks(module: nn.Module) -> dict[str, Any]:
    return getattr(vars(module).get("_diffusers_hook"), "hooks", {})


def _accelerate_hooks(module: nn.Module) -> list[Any]:
    hook = vars(module).get("_hf_hook")
    return [] if hook is None else list(getattr(hook, "hooks", [hook]))


def _offloads(hook: Any) -> bool:
    return getattr(hook, "offload", False) is True or "Offload" in type(hook).__name__
