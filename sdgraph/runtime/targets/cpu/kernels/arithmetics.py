"""The table of arithmetics in which the C kernels can compute matrix products. A new one is a row here.

The kernels' inputs and outputs are float32 in every arithmetic.
"""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from sdgraph.runtime.passes.plan import Arithmetic


@dataclass(frozen=True)
class CpuArithmetic(Arithmetic):
    prefix: str  # of the names of its C functions
    flags: tuple[str, ...]  # the C files with products are compiled once for each arithmetic, with these flags
    packed_dtype: torch.dtype  # of its prepacked weights; a kernel's wrapper finds the arithmetic by this
    shortest_sum: int  # a product with fewer terms stays in float32, since converting would cost what is saved
    is_fast: Callable[[Any], bool]  # whether the loaded C library has the processor's instructions for it


FLOAT32 = CpuArithmetic("float32", 0.0, "", (), torch.float32, 0, lambda c: True)
INT16 = CpuArithmetic("int16", 5e-3, "int16_", ("-DINT16",), torch.int32, 32, lambda c: c.multiplies_pairs())

ARITHMETICS = {arithmetic.name: arithmetic for arithmetic in (INT16, FLOAT32)}  # fastest first
