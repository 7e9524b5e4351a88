"""The arithmetic of the check against eager: other inputs, and distances between results."""

from __future__ import annotations

import torch
from torch import Tensor

from sdgraph.runtime.graph.structure import Tensors


class MismatchError(RuntimeError):
    pass


class TooCoarseError(MismatchError):
    def __init__(self, arithmetic: str, mismatch: MismatchError) -> None:
        super().__init__(f"with {arithmetic} products, {mismatch}")
        self.arithmetic = arithmetic


class MissedWriteError(RuntimeError):
    pass


def perturbed(tensor: Tensor) -> Tensor:
    """A copy with other values, so that a value frozen at capture shows. An index stays in range."""
    if tensor.is_floating_point():
        return tensor * 0.4 + 0.173  # no round number stays as it was
    if tensor.dtype in (torch.int32, torch.int64) and tensor.dim() <= 1:  # a timestep, or a class
        return torch.div(tensor, 3, rounding_mode="trunc")
    if tensor.dim() > 1:  # tokens, or a mask
        return torch.empty_like(tensor).copy_(tensor.roll(1, -1))
    return tensor.clone()


def require_same_form(actual: Tensors, expected: Tensors) -> None:
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            raise MismatchError(
                f"output {position} is {got.dtype} {tuple(got.shape)}; eager gives {wanted.dtype} {tuple(wanted.shape)}"
            )


def are_identical(left: Tensors, right: Tensors) -> bool:
    return all(torch.allclose(a.cpu(), b.cpu(), 0, 0, equal_nan=True) for a, b in zip(left, right, strict=True))


def are_finite(tensors: Tensors) -> bool:
    return all(bool(tensor.cpu().isfinite().all()) for tensor in tensors)


def errors(actual: Tensors, expected: Tensors) -> list[float]:
    """The relative L2 error of each output."""
    return [_relative_error(got.cpu(), wanted.cpu()) for got, wanted in zip(actual, expected, strict=True)]


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return 0.0 if torch.equal(got, wanted) else float("inf")
    finite = wanted.isfinite()
    if not torch.equal(got.isfinite(), finite):
        return float("inf")
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    got, wanted = (torch.where(finite, tensor, 0).to(wide) for tensor in (got, wanted))
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))
