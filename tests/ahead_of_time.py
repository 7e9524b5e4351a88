"""Builds the Triton kernels for a card that isn't there, just as their launches would, and prints their names."""

import sys
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from sdgraph.runtime.targets.gpu.kernels import launching, operators

TARGETS = {
    "sm_80": (GPUTarget("cuda", 80, 32), "cubin"),
    "sm_90": (GPUTarget("cuda", 90, 32), "cubin"),
    "gfx942": (GPUTarget("hip", "gfx942", 64), "hsaco"),
    "gfx1100": (GPUTarget("hip", "gfx1100", 32), "hsaco"),
}


def call_all(dtype, channels, groups, side, has_weights):
    x, rows = torch.zeros(2, channels, side, side, dtype=dtype), torch.zeros(side, channels, dtype=dtype)
    weight = torch.zeros(channels, dtype=dtype) if has_weights else None
    for kernel in (operators.whole_group_norm, operators.split_group_norm):
        kernel(x, groups, weight, weight, 1e-5, True)
    operators.geglu(torch.cat([rows, rows], -1))
    operators.add_layer_norm(rows, rows, weight, weight, 1e-5)
    operators.conv_sums(x, weight, x[..., :1, :1] if has_weights else None, x)


def main(name):
    target, binary = TARGETS[name]
    driver = {"get_current_target": lambda: target, "get_current_device": int, "get_current_stream": int}
    triton.runtime.driver.set_active(SimpleNamespace(**driver))

    def build(kernel, programs, *arguments, **constants):
        assert kernel.warmup(*arguments, grid=(programs,), **constants).asm[binary]
        print(kernel.fn.__name__)

    launching.launch = build
    for dtype in (torch.float16, torch.bfloat16, torch.float32):
        call_all(dtype, 320, 32, 16, has_weights=True)
    call_all(torch.float16, 1, 1, 1, has_weights=False)  # Triton makes a constant of each 1


if __name__ == "__main__":
    main(sys.argv[1])
