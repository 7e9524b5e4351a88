"""Runs a program of elementwise operators and norms over the rows of a tensor (rows.c)."""

import ctypes
import functools
from collections.abc import Sequence

import torch
from torch import Tensor

from .operators import address, check_status, empty, in_use, threads

# rows.c has the same names in this order.
OPERATIONS = (
    *("add", "subtract", "multiply", "scale", "shift", "activate"),
    *("rms_norm", "layer_norm", "rotate_pairs", "rotate_halves", "multiply_complex"),
)
MOST_REGISTERS = 32  # a program has one for each input, and one for each instruction's result
MOST_AXES, WIDTH_UNIT = 4, 32  # the last axis must be a multiple of the second

# An operation, the numbers of its two operands, and a constant. The inputs have the first numbers, and each
# instruction's result gets the next one.
Instruction = tuple[str, int, int, float]


class _Instruction(ctypes.Structure):
    _fields_ = [*((name, ctypes.c_int64) for name in ("operation", "a", "b")), ("constant", ctypes.c_double)]


class _Input(ctypes.Structure):
    _fields_ = [("data", ctypes.c_void_p), ("strides", ctypes.c_int64 * 3), ("is_bfloat16", ctypes.c_int64)]


@functools.lru_cache(maxsize=1024)
def _assembled(program: tuple[Instruction, ...]) -> ctypes.Array[_Instruction]:
    return (_Instruction * len(program))(*(_Instruction(OPERATIONS.index(name), *rest) for name, *rest in program))


def run_on_rows(program: tuple[Instruction, ...], inputs: Sequence[Tensor], shape: Sequence[int]) -> Tensor:
    """The inputs are broadcast to `shape`, which is that of the float32 result."""
    with torch._C.DisableTorchFunction():
        out, sizes = empty(*shape), _four_axes(shape)
        dense = [_with_dense_rows(tensor, shape[-1]).expand(shape).view(sizes) for tensor in inputs]
        described = (_Input * len(dense))(
            *(
                _Input(address(t), tuple(n * t.element_size() for n in t.stride()[:3]), t.element_size() == 2)
                for t in dense
            )
        )
        arguments = _assembled(program), len(program), described, len(dense), (ctypes.c_int64 * MOST_AXES)(*sizes)
        check_status(in_use().run_on_rows(*arguments, address(out), threads()))
    return out


def _four_axes(shape: Sequence[int]) -> tuple[int, ...]:
    return (*shape[:-1], *[1] * (MOST_AXES - len(shape)), shape[-1])


def _with_dense_rows(tensor: Tensor, width: int) -> Tensor:
    tensor = tensor if tensor.dtype == torch.bfloat16 else tensor.float()
    if tensor.dim() and tensor.shape[-1] == width and tensor.stride(-1) == 1:
        return tensor
    return tensor.expand(*tensor.shape[:-1], width).contiguous()
