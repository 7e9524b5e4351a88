import copy
import uuid

import torch
from torch import nn

from .networks import Linear, LowVramLora
from .patcher_extension import CallbacksMP

_SHARED = ("model", "load_device", "backup", "replaced_objects", "patches_uuid", "is_low_on_memory")


class ModelPatcher:
    def __init__(self, model, device="cpu"):
        self.model, self.load_device, self.parent, self.is_low_on_memory = model, torch.device(device), None, False
        self.backup, self.replaced_objects, self.patches_uuid = {}, {}, uuid.uuid4()
        self.patches, self.object_patches, self.wrappers, self.callbacks = {}, {}, {}, {}
        self.model_options = {"transformer_options": {}}
        vars(model).setdefault("model_lowvram", False)

    def clone(self):
        new = ModelPatcher(self.model)
        vars(new).update({name: getattr(self, name) for name in _SHARED}, parent=self)
        for name in ("patches", "object_patches", "wrappers", "callbacks"):
            setattr(new, name, dict(getattr(self, name)))
        new.model_options = copy.deepcopy(self.model_options)
        self._notify(CallbacksMP.ON_CLONE, new)
        return new

    def with_lora(self, factors, strength):
        """`factors` has the up and the down matrix for each layer's name."""
        new = self.clone()
        new.patches, new.patches_uuid = {name: [(strength, pair)] for name, pair in factors.items()}, uuid.uuid4()
        return new

    def is_dynamic(self):
        return False

    def model_patches_models(self):
        return []

    def add_wrapper_with_key(self, kind, key, wrapper):
        self.wrappers[kind, key] = wrapper

    def remove_wrappers_with_key(self, kind, key):
        self.wrappers.pop((kind, key), None)

    def get_wrappers(self, kind, key=None):
        return [wrapper for (of, name), wrapper in self.wrappers.items() if of == kind and key in (None, name)]

    def add_callback_with_key(self, kind, key, callback):
        self.callbacks[kind, key] = callback

    def remove_callbacks_with_key(self, kind, key):
        self.callbacks.pop((kind, key), None)

    def add_object_patch(self, name, value):
        self.object_patches[name] = value

    def get_model_object(self, name):
        return (self.replaced_objects | self.object_patches).get(name) or getattr(self.model, name)

    def loaded_size(self):
        return sum(weight.nbytes for weight in self.model.parameters())

    def partially_load(self, device, extra, force_patch_weights=False):
        self._unpatch(weights=getattr(self.model, "loaded_uuid", None) != self.patches_uuid)
        for name, value in self.object_patches.items():
            self.replaced_objects[name] = getattr(self.model, name)
            setattr(self.model, name, value)
        if self.model.loaded_uuid is None:
            self._apply_loras()
        self.model.loaded_uuid, self.model.model_lowvram = self.patches_uuid, self.is_low_on_memory

    def partially_unload(self, device, wanted):
        return wanted

    def detach(self, unpatch_all=True):
        if unpatch_all:
            self._unpatch(weights=True)
        self._notify(CallbacksMP.ON_DETACH, unpatch_all)

    def _apply_loras(self):
        for name, patches in self.patches.items():
            layer = self.model.get_submodule(name)
            if hasattr(layer.weight, "patches"):
                layer.weight.patches = patches
            elif self.is_low_on_memory:
                layer.weight_function = [LowVramLora(name, self.patches)]
            else:
                self.backup[name] = layer.weight
                merged = LowVramLora(name, self.patches)(layer.weight.float().clone())
                layer.weight = nn.Parameter(merged.to(layer.weight.dtype), requires_grad=False)

    def _unpatch(self, weights):
        while self.replaced_objects:
            setattr(self.model, *self.replaced_objects.popitem())
        if not weights:
            return
        self.model.loaded_uuid = None
        while self.backup:
            name, weight = self.backup.popitem()
            self.model.get_submodule(name).weight = weight
        for layer in filter(lambda module: isinstance(module, Linear), self.model.modules()):
            layer.weight_function = []
            if hasattr(layer.weight, "patches"):
                layer.weight.patches = []

    def _notify(self, kind, *arguments):
        for (of, _), callback in self.callbacks.items():
            if of == kind:
                callback(self, *arguments)
