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
    files: tuple[str, ...]  # the C files that are compiled once more for it
    flags: tuple[str, ...]  # and the flags for that
    packed_dtype: torch.dtype  # of its prepacked weights; a kernel's wrapper finds the arithmetic by this
    shortest_sum: int  # a product with fewer terms stays in float32, since converting would cost what is saved
    is_fast: Callable[[Any], bool]  # whether the loaded C library has the processor's instructions for it


_PRODUCTS = ("attention", "gemm", "linear", "stored", "winograd2", "winograd4")

FLOAT32 = CpuArithmetic("float32", 0.0, "", _PRODUCTS, (), torch.float32, 0, lambda c: True)
INT16 = CpuArithmetic("int16", 5e-3, "int16_", _PRODUCTS, ("-DINT16",), torch.int32, 32, lambda c: c.multiplies_pairs())
# Only a layer that the model itself defines as an int8 product gets this, so it adds no error and has no tolerance.
INT8 = CpuArithmetic("int8", 0.0, "int8_", ("stored",), ("-DINT8",), torch.int8, 0, lambda c: c.multiplies_bytes())

ARITHMETICS = {arithmetic.name: arithmetic for arithmetic in (INT8, INT16, FLOAT32)}
FOR_FLOAT_LAYERS = (INT16, FLOAT32)  # fastest first
