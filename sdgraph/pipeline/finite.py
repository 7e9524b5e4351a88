"""No picture is made from NaN or infinity."""

from __future__ import annotations

from torch import Tensor


class NotFiniteError(ArithmeticError):
    """The stage that ran last gave NaN or infinity."""


def require_finite(tensor: Tensor) -> Tensor:
    if not bool(tensor.isfinite().all()):
        raise NotFiniteError
    return tensor
