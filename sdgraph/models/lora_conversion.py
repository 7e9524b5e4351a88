"""Finds the tensors of a LoRA that diffusers' loader would drop, which it does without an error."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Iterable
from typing import Any

import torch
from torch import Tensor

from .checkpoint import Weights
from .lora_keys import group_keys


class Conversion:
    """A file's tensors under diffusers' names, and the keys of the file that each one was made from.

    The converters rename, scale and split tensors. A zero that requires a gradient is added to each of the file's
    tensors first, so that autograd knows the origin of every result.
    """

    @torch.inference_mode(False)
    @torch.enable_grad()
    def __init__(self, pipeline: Any, weights: Weights) -> None:
        self._groups = list(group_keys(weights)[0].values())
        self._keys = list(weights)
        self._zeros = {key: torch.zeros((), requires_grad=True) for key in weights if not key.endswith(".alpha")}
        traced = {
            key: _computable(value) + self._zeros[key] if key in self._zeros else value.clone()
            for key, value in weights.items()
        }
        options = {"unet_config": pipeline.unet.config} if hasattr(pipeline, "unet") else {}
        converted = pipeline.lora_state_dict(traced, **options)
        self._traced: Weights = converted[0] if isinstance(converted, tuple) else converted
        self.weights = {key: value.detach() for key, value in self._traced.items()}

    def lost_keys(self, unmatched: Collection[str] = ()) -> list[str]:
        """Return the file's keys that the conversion dropped, or that it turned into the keys in `unmatched`."""
        lost = (self._zeros.keys() - self._origins(self._traced)) | self._origins(unmatched)
        # An alpha is read as a number, which autograd can't follow. It is applied if its layer's factors are.
        applied_alphas = {
            keys.get("alpha") for keys in self._groups if any(key in self._zeros.keys() - lost for key in keys.values())
        }
        return [key for key in self._keys if key in lost or (key not in self._zeros and key not in applied_alphas)]

    def unloadable_keys(self) -> list[str]:
        """The converted keys that diffusers' loader would ignore or mishandle."""
        # FLUX's loader would write a key that isn't a LoRA's, such as a norm's, over the model's own weight.
        found = [key for key in self.weights if "lora" not in key and not key.endswith(".alpha")]
        for keys in group_keys(self.weights)[0].values():
            if ("up" in keys) != ("down" in keys):
                found += keys.values()
            elif keys.keys() >= {"alpha", "down"} and self.weights[keys["alpha"]] != len(self.weights[keys["down"]]):
                found.append(keys["alpha"])  # the converters remove each alpha that they apply
        return found

    def absent_from(self, parameters: Iterable[Tensor]) -> list[str]:
        """The converted keys whose values aren't among an adapter's parameters."""
        loaded = Counter(_fingerprint(parameter.detach()) for parameter in parameters)
        dtypes, absent = {dtype for dtype, *_ in loaded}, []
        for key, value in self.weights.items():
            if key.endswith(".alpha"):
                continue
            candidates = (_fingerprint(value.to(dtype)) for dtype in dtypes)
            if found := next((candidate for candidate in candidates if loaded[candidate]), None):
                loaded[found] -= 1
            else:
                absent.append(key)
        return absent

    @torch.inference_mode(False)
    @torch.enable_grad()
    def _origins(self, converted_keys: Iterable[str]) -> set[str]:
        sums = [self._traced[key].sum() for key in converted_keys if self._traced[key].requires_grad]
        if not sums:
            return set()
        gradients = torch.autograd.grad(sums, list(self._zeros.values()), allow_unused=True, retain_graph=True)
        return {key for key, gradient in zip(self._zeros, gradients, strict=True) if gradient is not None}


def _computable(value: Tensor) -> Tensor:
    return value if value.is_floating_point() and value.element_size() > 1 else value.float()


def _fingerprint(value: Tensor) -> tuple[Any, ...]:
    """Equal for a tensor and its copy in an adapter, even if the loader padded that copy with zeros."""
    values = value.cpu()[value.cpu() != 0]
    return value.dtype, len(values), *values[:4].tolist(), *values[-4:].tolist()
