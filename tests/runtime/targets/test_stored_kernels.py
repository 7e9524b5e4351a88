"""The kernels that read weights as they are stored, and the programs over rows, against float64."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st
from torch.nn import functional

from sdgraph.quantized.formats import FORMATS, Parts
from sdgraph.runtime.targets.cpu.kernels import stored
from sdgraph.runtime.targets.cpu.kernels.rows import run_on_rows
from sdgraph.runtime.targets.cpu.passes.rows import fuse_rows
from tests.quantized.layers import GGML, error, matrix
from tests.runtime.passes.test_passes import layouts, noise, rewritten

pytestmark = pytest.mark.usefixtures("kernels")
PLAIN = {name: dtype for dtype, name in stored.PLAIN_FORMATS.items()}
LIMITS = {"float32": 2e-6, "int16": 4e-4, "int8": 1.5e-2}
ACTIVATIONS = {
    "": lambda x: x,
    "silu": functional.silu,
    "gelu": functional.gelu,
    "gelu_tanh": lambda x: functional.gelu(x, approximate="tanh"),
}


def weight_in(name, outputs, depth):
    """Return the kernel's arguments for a weight, its values, and its rotation."""
    if name in PLAIN:
        weight = matrix(outputs, depth + 3).to(PLAIN[name])[:, 3:]  # its rows have gaps, and aren't aligned
        return (weight, None, None, name, False), weight.double(), 0
    parts = FORMATS[name].quantize(matrix(outputs, depth))
    return (*parts, name, False), FORMATS[name].dequantize(parts).double(), FORMATS[name].rotation


def product(x, weight, rotation, arithmetic, bias=None, activation=""):
    parts = x if isinstance(x, tuple) else (x,)
    shape = (*parts[0].shape[:-1], len(weight[0]))
    return stored.stored_linear(
        stored.pack_tokens(parts, rotation, arithmetic), weight, bias, shape, arithmetic, activation
    )


@pytest.mark.parametrize("name", sorted({*FORMATS, *PLAIN}))
@settings(max_examples=5)
@given(st.integers(1, 70), st.integers(8, 260), st.integers(1, 1400), st.sampled_from(list(ACTIVATIONS)), layouts)
@example(270, 50, 4400, "", "dense")  # several blocks of tokens, and of each sum
def test_a_layer_of_any_shape(name, rows, outputs, depth, activation, layout):
    depth += -depth % (FORMATS[name].block if name in FORMATS else 1)
    (weight, values, rotation), x = weight_in(name, outputs, depth), noise(rows, depth, layout=layout)
    bias = noise(outputs) if activation else None
    expected = ACTIVATIONS[activation](functional.linear(x.double(), values, bias if bias is None else bias.double()))
    for arithmetic in LIMITS if name.startswith("int8") else ("float32", "int16"):
        parts = x.tensor_split([depth // 3], -1) if depth > 2 else x
        assert error(product(parts, weight, rotation, arithmetic, bias, activation), expected) < LIMITS[arithmetic]


@pytest.mark.parametrize("name", [name for name, format in FORMATS.items() if not format.rotation])
def test_any_bytes_decode_as_in_pytorch(name):
    format, generator = FORMATS[name], torch.Generator().manual_seed(0)
    like = format.quantize(matrix(130, 512 + format.block))
    codes, tiles = (
        part if part is None else torch.randint(256, part.shape, generator=generator).to(part.dtype)
        for part in (like.codes, like.block_scales)
    )
    for in_half in (False, True) if name in GGML else (False,):
        expected = format.dequantize(parts := Parts(codes, like.scale, tiles), in_half)
        actual, finite = stored.dequantize(*parts, name, in_half), expected.isfinite()
        assert torch.equal(actual[finite], expected[finite]) and (in_half or not actual[~finite].isfinite().any())


def test_every_float16_is_decoded():
    weight = torch.arange(1 << 16).to(torch.int16).view(torch.float16).view(256, 256)
    actual = stored.dequantize(weight, None, None, "f16", False)
    torch.testing.assert_close(actual, weight.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("arithmetic", LIMITS)
@pytest.mark.parametrize("size", [1e-25, 1.0, 1e15])
def test_no_sum_overflows_and_nothing_hides_nan(arithmetic, size):
    codes, x = torch.full((8, 4096), -128, dtype=torch.int8), torch.full((4, 4096), -size)
    x[1], x[2, 7], x[3, 4000] = 0, torch.nan, torch.inf
    actual = product(x, (codes, None, None, "int8", False), 0, arithmetic)
    assert error(actual[0], torch.full((8,), 128 * 4096 * size)) < 1e-3
    assert not actual[1].any() and not actual[2:].isfinite().any()


def interleaved(x, cos, sin):
    real, imaginary = x.reshape(*x.shape[:-1], -1, 2).unbind(-1)
    return x * cos + torch.stack([-imaginary, real], -1).flatten(3) * sin


def in_halves(x, cos, sin):
    return x * cos + torch.cat((-x[..., x.shape[-1] // 2 :], x[..., : x.shape[-1] // 2]), -1) * sin


def as_complex(x, cos, sin):
    factors = torch.complex(cos[..., ::2], sin[..., ::2])
    return torch.view_as_real(torch.view_as_complex(x.reshape(*x.shape[:-1], -1, 2)) * factors).flatten(3)


def swapped_otherwise(x, cos, sin):
    return x * cos + torch.cat((-x[..., :32], x[..., 32:]), -1) * sin


@pytest.mark.parametrize("rope", [interleaved, in_halves, as_complex, swapped_otherwise])
def test_an_rms_norm_and_rope_are_one_program(rope):
    def head(x, cos, sin, weight):
        return rope(x * torch.rsqrt(x.pow(2).mean(-1, keepdim=True) + 1e-6) * weight, cos, sin)

    inputs = [noise(2, 130, 5, 64), noise(1, 130, 1, 64), noise(130, 1, 64)]
    called = rewritten([fuse_rows], head, inputs, [noise(64)])
    assert called.count(run_on_rows) == 1 + (rope is swapped_otherwise)
    assert ("neg" in str(called)) == (rope is swapped_otherwise) and "rsqrt" not in str(called)


@settings(max_examples=8)
@given(st.integers(1, 3), st.sampled_from([32, 96, 1056]), layouts, st.sampled_from(list(ACTIVATIONS)))
def test_modulation_and_gates(batch, width, layout, activation):
    def block(x, shift, gate, by_token, weight):
        normed = functional.layer_norm(x, (width,), weight) * (1 + gate) + shift
        return (x - ACTIVATIONS[activation](normed * 0.5 - 1) * gate) * by_token + functional.rms_norm(
            x, (width,), eps=0.1
        )

    tokens = (1 << 16) // width + 1
    inputs = [noise(batch, tokens, width, layout=layout), noise(width), noise(batch, 1, width), noise(tokens, 1)]
    called = rewritten([fuse_rows], block, inputs, [noise(width)])
    assert called.count(run_on_rows) == 1 and len(called) == 2  # the other is the small `1 + gate`


def test_a_long_chain_is_cut_into_programs():
    def chain(x):
        for number in range(50):
            x = x * 1.01 + number / 50
        return x

    assert 4 <= rewritten([fuse_rows], chain, [noise(1024, 64)]).count(run_on_rows) <= 10


@pytest.mark.slow
def test_under_address_sanitizer(tmp_path):
    # Instrumenting every kernel at -O3 takes minutes, so only the files that these tests run are instrumented.
    (compiler := tmp_path / "cc").write_text(
        'case "$*" in *stored.c*|*formats.c*|*rows.c*|*-shared*) checks=-fsanitize=address;; esac\n'
        'LD_PRELOAD= exec gcc "$@" -O1 $checks\n'
    )
    runtime = subprocess.run(["gcc", "-print-file-name=libasan.so"], capture_output=True, text=True, check=True).stdout
    standard = subprocess.run(
        ["gcc", "-print-file-name=libstdc++.so"], capture_output=True, text=True, check=True
    ).stdout
    variables = {
        "LD_PRELOAD": f"{runtime.strip()} {standard.strip()}",
        "ASAN_OPTIONS": "detect_leaks=0:malloc_context_size=0",
    }
    variables |= {"CC": f"sh {compiler}", "PYTEST_ADDOPTS": "-q -p no:xdist"}
    command = [sys.executable, "-m", "pytest", __file__, "-m", "not slow"]
    run = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert run.returncode == 0 and " passed" in run.stdout, run.stdout[-3000:] + run.stderr[-3000:]
