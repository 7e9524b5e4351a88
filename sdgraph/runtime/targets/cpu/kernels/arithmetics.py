"""The table of arithmetics in which the C kernels can compute matrix products. A new one is a row here,
and one in `PRODUCT_FILES` of build.py.

The kernels' inputs and outputs are float32 in every arithmetic.
"""

from dataclasses import dataclass
from typing import Any

import torch

from sdgraph.runtime.passes.plan import Arithmetic


@dataclass(frozen=True)
class CpuArithmetic(Arithmetic):
    prefix: str  # of the names of its C functions
    packed_dtype: torch.dtype  # of its prepacked weights; a kernel's wrapper finds the arithmetic by this
    shortest_sum: int  # a product with fewer terms stays in float32, since converting would cost what is saved

    def is_fast(self, kernels: Any) -> bool:
        """Whether the loaded variant of the kernels has fast instructions for it."""
        return self.name == "float32" or self.name in kernels.arithmetics


FLOAT32 = CpuArithmetic("float32", 0.0, "", torch.float32, 0)
INT16 = CpuArithmetic("int16", 5e-3, "int16_", torch.int32, 32)
# Only a layer that the model itself defines as an int8 product gets this, so it adds no error and has no tolerance.
INT8 = CpuArithmetic("int8", 0.0, "int8_", torch.int8, 0)

ARITHMETICS = {arithmetic.name: arithmetic for arithmetic in (INT8, INT16, FLOAT32)}
FOR_FLOAT_LAYERS = (INT16, FLOAT32)  # fastest first
