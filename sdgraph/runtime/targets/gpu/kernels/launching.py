"""The one place where Triton kernels are started."""

from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor


def launch(kernel: Any, programs: int, first: Tensor, *arguments: Any, **constants: Any) -> None:
    """Grids have one axis, since the others end at 65,535."""
    # Triton uses the current card, wherever the tensors are.
    with nullcontext() if first.is_cpu else torch.get_device_module(first.device).device(first.device):
        kernel[(programs,)](first, *arguments, **constants)
