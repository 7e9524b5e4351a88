"""The change that each kind of LoRA makes to one weight: LoRA and LoCon, LoHa, LoKr, a full difference, and DoRA."""

from __future__ import annotations

import math
from collections.abc import Collection
from dataclasses import dataclass

import torch
from torch import Tensor

Parts = dict[str, Tensor]  # one layer's LoRA tensors, by their role: "up", "down", "alpha", "hada_w1_a" and so on
Rows = tuple[tuple[int, int], ...]  # runs of a matrix's rows, each as its first row and its length

_OPTIONAL_ROLES = {"alpha", "dora_scale", "magnitude"}
_HADAMARD = {"hada_w1_a", "hada_w1_b", "hada_w2_a", "hada_w2_b"}
_FIRST_FACTORS = ({"lokr_w1"}, {"lokr_w1_a", "lokr_w1_b"})
_SECOND_FACTORS = ({"lokr_w2"}, {"lokr_w2_a", "lokr_w2_b"}, {"lokr_w2_a", "lokr_w2_b", "lokr_t2"})
_KINDS = (
    *({"up", "down"}, {"up", "down", "mid"}, {"diff"}),
    *(_HADAMARD, _HADAMARD | {"hada_t1", "hada_t2"}),
    *(first | second for first in _FIRST_FACTORS for second in _SECOND_FACTORS),
)


def is_complete(roles: Collection[str]) -> bool:
    """Whether these roles make up one supported kind of LoRA, with none missing."""
    return set(roles) - _OPTIONAL_ROLES in _KINDS


def rank_of(parts: Parts) -> int | None:
    """Return the rank, by which alpha is divided. A LoKr of two full factors has no rank, and ignores alpha."""
    return next((len(parts[role]) for role in ("down", "hada_w1_b", "lokr_w2_b", "lokr_w1_b") if role in parts), None)


def fits(parts: Parts, shape: tuple[int, ...]) -> bool:
    try:
        meta_parts = {role: part.to("meta") for role, part in parts.items()}
        change = _product(meta_parts)
        if "dora_scale" in parts or "magnitude" in parts:
            _with_magnitude(change.reshape(shape), meta_parts)
    except (RuntimeError, IndexError, TypeError):
        return False
    return change.shape[:1] == shape[:1] and change.numel() == math.prod(shape) and rank_of(parts) != 0


@dataclass(frozen=True)
class Update:
    parts: Parts
    scale: float  # alpha over the rank
    strength: float
    shape: tuple[int, ...]  # of the weight that it was trained on
    rows: Rows  # those of the trained weight that the model's weight has: only some, if that was a fused projection
    is_transposed: bool = False  # the model keeps the weight as (inputs, outputs)

    def change(self, weight: Tensor) -> Tensor:
        if self.is_transposed:
            return self._change(weight.T).T
        if weight.ndim == 4 and (more := weight.shape[1] - self.shape[1]):  # an inpainting model's extra inputs
            return torch.nn.functional.pad(self._change(weight[:, :-more]), (0, 0, 0, 0, 0, more))
        return self._change(weight)

    def _change(self, weight: Tensor) -> Tensor:
        parts = {role: part.float() for role, part in self.parts.items()}
        change = take_rows(_product(parts).reshape(self.shape), self.rows, 0)
        if "dora_scale" in parts or "magnitude" in parts:  # the strength blends the finished weight, as in A1111
            return self.strength * (_with_magnitude(weight + self.scale * change, parts) - weight)
        return change.mul_(self.strength * self.scale)


def take_rows(tensor: Tensor, rows: Rows, axis: int) -> Tensor:
    runs = [tensor.narrow(axis, first, count) for first, count in rows]
    return runs[0] if len(runs) == 1 else torch.cat(runs, axis)


def _product(parts: Parts) -> Tensor:
    if "diff" in parts:
        return parts["diff"].clone()
    if "mid" in parts:
        return _multiply_factors(parts["up"].flatten(1).T, parts["down"], parts["mid"])
    if "up" in parts:
        return _multiply_factors(parts["up"], parts["down"])
    if "hada_w1_a" in parts:
        first, second = (
            _multiply_factors(parts[f"hada_w{n}_a"], parts[f"hada_w{n}_b"], parts.get(f"hada_t{n}")) for n in "12"
        )
        return first * second
    return torch.kron(*kronecker_factors(parts))


def kronecker_factors(parts: Parts) -> tuple[Tensor, Tensor]:
    """The two matrices whose Kronecker product is a LoKr's change."""
    first, second = (
        parts[f"lokr_w{n}"]
        if f"lokr_w{n}" in parts
        else _multiply_factors(parts[f"lokr_w{n}_a"], parts[f"lokr_w{n}_b"], parts.get(f"lokr_t{n}"))
        for n in "12"
    )
    return first.flatten(1).contiguous(), second.flatten(1).contiguous()


def _multiply_factors(outputs: Tensor, inputs: Tensor, core: Tensor | None = None) -> Tensor:
    """Multiply low-rank factors into a matrix with a row for each output.

    With a Tucker `core`, which holds the convolution's kernel, both factors have the rank as their first dimension.
    """
    if core is None:
        return outputs.flatten(1) @ inputs.flatten(1)
    return torch.einsum("abk,ao,bi->oik", core.flatten(2), outputs, inputs.flatten(1)).flatten(1)


def _with_magnitude(weight: Tensor, parts: Parts) -> Tensor:
    """Rescale the weight to DoRA's magnitudes.

    PEFT stores one magnitude for each output. LyCORIS stores one for each output or each input, as its shape shows.
    """
    lengths = parts.get("dora_scale")
    axis = int(lengths is not None and lengths.ndim > 1 and len(lengths) == 1 and len(weight) > 1)
    norms = torch.linalg.vector_norm(weight, dim=[other for other in range(weight.ndim) if other != axis], keepdim=True)
    lengths = parts["magnitude"] if lengths is None else lengths
    return weight * (lengths.reshape(norms.shape) / (norms + torch.finfo(norms.dtype).eps))
