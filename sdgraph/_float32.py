"""Runs half-precision code in float32, without a float32 copy of its weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

HALF_TYPES = (torch.float16, torch.bfloat16)


def mark_as_only_stored(weight: Tensor) -> None:
    """Mark a weight that its layer casts to float32 at each use. Its dtype is then only a storage format."""
    vars(weight)["is_only_stored"] = True


def is_only_stored(weight: Tensor) -> bool:
    return "is_only_stored" in vars(weight)


def widen(value: Any) -> Any:
    """Convert half-precision tensors and dtypes to float32, also inside lists and tuples. Leave other values alone."""
    if type(value) in (list, tuple):
        return type(value)(map(widen, value))
    if isinstance(value, Tensor):
        return value.float() if value.dtype in HALF_TYPES else value
    return torch.float32 if isinstance(value, torch.dtype) and value in HALF_TYPES else value


class InFloat32(TorchFunctionMode):
    """Upcasts the operands of each operator to float32 as it runs, and ignores casts to a half type."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("half", "bfloat16"):
            return args[0].float()
        if name == "__get__":  # reading a weight's shape must not copy it
            return func(*args)
        if name in ("view", "view.dtype") and isinstance(
            args[-1], torch.dtype
        ):  # such as the scales among a GGUF weight's bytes
            return func(*args)
        # Use the PyTorch equivalent of a custom kernel, to avoid compiling the kernel for float32.
        func = getattr(func, "plain", func)
        return func(*map(widen, args), **{key: widen(value) for key, value in (kwargs or {}).items()})
