"""Checks a new program against the untouched module."""

from __future__ import annotations

import torch
from torch import Tensor

from .stage import Tensors

_HALF_TOLERANCES = {torch.bfloat16: 0.25, torch.float16: 0.05}


class MismatchError(RuntimeError):
    pass


class ImpureStageError(RuntimeError):
    pass


def perturbed(inputs: Tensors) -> list[Tensor]:
    """Copies with other floating values, so that a value frozen at capture shows in the check."""
    # Far enough to exceed even bfloat16's tolerance, and with no round number left as it was.
    return [tensor * 0.4 + 0.173 if tensor.is_floating_point() else tensor.clone() for tensor in inputs]


def tolerance(dtypes: set[torch.dtype], float32_tolerance: float) -> float:
    """The relative L2 error allowed, by the coarsest type that takes part."""
    return max([float32_tolerance, *(_HALF_TOLERANCES.get(dtype, 0.0) for dtype in dtypes)])


def compare(actual: Tensors, expected: Tensors, limit: float) -> float:
    """Return the worst relative L2 error, or raise if it passes the limit."""
    worst = 0.0
    for position, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        if got.shape != wanted.shape or got.dtype != wanted.dtype:
            raise MismatchError(
                f"output {position} is {got.dtype} {tuple(got.shape)}; eager gives {wanted.dtype} {tuple(wanted.shape)}"
            )
        error = _relative_error(got.cpu(), wanted.cpu())
        if not error <= limit:
            raise MismatchError(f"output {position} differs from eager: relative error {error:.2g}, limit {limit:g}")
        worst = max(worst, error)
    return worst


def _relative_error(got: Tensor, wanted: Tensor) -> float:
    if not (wanted.is_floating_point() or wanted.is_complex()):
        return 0.0 if torch.equal(got, wanted) else float("inf")
    finite = wanted.isfinite()
    if not torch.equal(got.isfinite(), finite):
        return float("inf")
    wide = torch.complex128 if wanted.is_complex() else torch.float64
    got, wanted = (torch.where(finite, tensor, 0).to(wide) for tensor in (got, wanted))
    return float((got - wanted).norm() / wanted.norm().clamp(min=1e-30))
