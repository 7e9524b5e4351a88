"""Each Triton kernel against torch in float64, on a card if there is one and otherwise in Triton's interpreter."""

import os
import subprocess
import sys

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from sdgraph.runtime.targets.gpu.kernels import operators
from tests.running import ROOT

pytestmark = pytest.mark.triton

IS_INTERPRETED = os.environ.get("TRITON_INTERPRET") == "1"
DEVICE = "cpu" if IS_INTERPRETED else "cuda"
every_type = pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16], ids=str)
layouts, flags = st.sampled_from(["dense", "channels-last", "gaps"]), st.booleans()
few = settings(max_examples=8)  # on a card, most are another build


def noise(*shape, dtype, layout="dense", seed=0):
    generator = torch.Generator().manual_seed(sum(shape) + seed)
    if layout == "gaps":
        return torch.randn((*shape[:-1], 2 * shape[-1] + 1), generator=generator).to(DEVICE, dtype)[..., 1::2]
    x = torch.randn(shape, generator=generator).to(DEVICE, dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "channels-last" and x.dim() > 1 else x


def assert_like_torch(kernel, *arguments, slack=None):
    """No value is further off than rounding its float32 result explains."""
    before = [part.clone() if isinstance(part, torch.Tensor) else part for part in arguments]
    results = kernel(*arguments)
    exact = kernel.plain(*map(widened, arguments))
    if isinstance(results, tuple):  # the norm is that of the rounded sum
        exact = exact[0], kernel.plain(results[0].double(), 0, *map(widened, arguments[2:]))[1]
    for got, wanted in zip(*(r if isinstance(r, tuple) else [r] for r in (results, exact)), strict=True):
        assert (got.dtype, got.shape) == (arguments[0].dtype, wanted.shape)
        limit = slack or 2e-6 * max(float(wanted.abs().max()), 1)
        torch.testing.assert_close(got.double(), wanted, rtol=torch.finfo(got.dtype).eps, atol=limit)
    assert all(torch.equal(a, b) for a, b in zip(before, arguments, strict=True) if isinstance(a, torch.Tensor))


def widened(value):
    return value.double() if isinstance(value, torch.Tensor) else value


@every_type
@pytest.mark.parametrize("kernel", [operators.whole_group_norm, operators.split_group_norm], ids=["whole", "split"])
@few
@given(
    batch=st.integers(1, 2),
    groups=st.integers(1, 5),
    size=st.sampled_from([1, 3, 4, 10, 70]),
    sides=st.sampled_from([(3, 1), (5, 7), (13, 11), (9,), (2, 3, 5)]),
    layout=layouts,
    activated=flags,
    affine=flags,
)
@example(batch=2, groups=5, size=10, sides=(13, 11), layout="channels-last", activated=True, affine=True)
@example(batch=1, groups=1, size=2100, sides=(1, 3), layout="dense", activated=False, affine=True)
@example(batch=2, groups=2, size=30, sides=(), layout="dense", activated=False, affine=False)
def test_group_norm(kernel, dtype, batch, groups, size, sides, layout, activated, affine):
    x = noise(batch, groups * size, *sides, dtype=dtype, layout=layout)
    weight, bias = (noise(groups * size, dtype=dtype, layout=layout, seed=n) if affine else None for n in (1, 2))
    assert_like_torch(kernel, x, groups, weight, bias, 1e-5, activated)


@pytest.mark.parametrize("dtype, mean", [(torch.float32, 3e4), (torch.float16, 3e4), (torch.bfloat16, 1e4)], ids=str)
def test_group_norm_stays_accurate_on_a_1024_px_map_with_a_large_mean(dtype, mean, monkeypatch):
    from sdgraph.runtime.targets.gpu.kernels import group_norm

    if IS_INTERPRETED:  # it pays for each step, and not for each value
        monkeypatch.setattr(group_norm, "_TILE", 1 << 16)
        monkeypatch.setattr(group_norm, "_NARROWEST_READ", 4)
        monkeypatch.setattr(group_norm, "_PROGRAMS", 8)
    x = noise(1, 4, 1024, 1024, dtype=torch.float32, layout="channels-last") * 100 + mean
    x[..., 0, 0] = -mean  # an outlier where a shifted sum would take its shift
    of_the_mean = torch.finfo(torch.float32).eps * mean / 100  # in deviations; raw squares would be off by 1e-2
    assert_like_torch(operators.split_group_norm, x.to(dtype), 1, None, None, 1e-6, True, slack=of_the_mean)


def test_group_norm_over_many_chunks():
    x = noise(1, 64, 49, 47, dtype=torch.float32, layout="channels-last") + torch.arange(49, device=DEVICE)[:, None]
    assert_like_torch(operators.split_group_norm, x, 1, None, None, 1e-6, False)


def test_a_nan_spoils_only_its_own_group():
    x = noise(2, 12, 9, 9, dtype=torch.float32)
    x[1, 4, 3, 3] = torch.nan
    for kernel in (operators.whole_group_norm, operators.split_group_norm):
        torch.testing.assert_close(*(f(x, 4, None, None, 1e-5, True) for f in (kernel, kernel.plain)), equal_nan=True)


def test_one_picture_of_the_vae_fills_a_card(monkeypatch):
    from sdgraph.runtime.targets.gpu.kernels import launching

    grids = []
    monkeypatch.setattr(launching, "launch", lambda kernel, programs, *rest, **constants: grids.append(programs))
    for channels, side in ((128, 1024), (512, 64)):
        operators.split_group_norm(torch.empty(1, channels, side, side, device="meta"), 32, None, None, 1e-6, True)
    assert len(grids) == 4 and min(grids) >= 512


@every_type
@few
@given(rows=st.sampled_from([(), (1,), (2, 9), (35,)]), width=st.sampled_from([1, 7, 64, 131]), layout=layouts)
@example(rows=(2, 9), width=131, layout="gaps")
def test_geglu(dtype, rows, width, layout):
    assert_like_torch(operators.geglu, 3 * noise(*rows, 2 * width, dtype=dtype, layout=layout))


@every_type
@few
@given(
    rows=st.sampled_from([(), (2, 9), (35,)]), width=st.sampled_from([1, 7, 320, 2049]), layout=layouts, affine=flags
)
@example(rows=(2, 9), width=320, layout="channels-last", affine=True)
def test_residual_and_layer_norm(dtype, rows, width, layout, affine):
    x, residual = noise(*rows, width, dtype=dtype), noise(*rows, width, dtype=dtype, layout=layout, seed=1)
    weight, bias = (noise(width, dtype=dtype, layout=layout, seed=n) if affine else None for n in (2, 3))
    assert_like_torch(operators.add_layer_norm, x, residual, weight, bias, 1e-5)


@every_type
@few
@given(shape=st.sampled_from([(1, 1, 1, 1), (3, 5, 3, 7), (2, 70, 4, 5)]), layout=layouts, has=st.tuples(*[flags] * 3))
@example(shape=(2, 70, 4, 5), layout="gaps", has=(True, True, True))
def test_sums_after_a_convolution(dtype, shape, layout, has):
    batch, channels = shape[:2]
    bias, residual = noise(channels, dtype=dtype, layout=layout), noise(*shape, dtype=dtype, layout=layout, seed=1)
    sample_bias = noise(batch, channels + 9, dtype=dtype, layout=layout)[:, 4 : 4 + channels, None, None]
    terms = [term if is_there else None for term, is_there in zip((bias, sample_bias, residual), has, strict=True)]
    assert_like_torch(operators.conv_sums, noise(*shape, dtype=dtype, layout="channels-last"), *terms)


@pytest.mark.skipif(IS_INTERPRETED, reason="needs a card")
@pytest.mark.parametrize("name", ["flash_attention", "efficient_attention", "cudnn_attention"])
def test_attention_kernels_by_name(name):
    kernel, packed = getattr(operators, name), noise(2, 77, 3 * 128, dtype=torch.float16)
    heads = [part.unflatten(2, (2, 64)).transpose(1, 2) for part in packed.chunk(3, -1)]
    torch.testing.assert_close(kernel(*heads, 0.1), kernel.plain(*heads, 0.1), atol=2e-3, rtol=2e-3)


@pytest.mark.parametrize("target", ["sm_80", "sm_90", "gfx942", "gfx1100"])
def test_every_kernel_compiles_ahead_of_time(target, tmp_path):
    variables = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command = [sys.executable, "-m", "tests.ahead_of_time", target]
    done = subprocess.run(command, cwd=ROOT, env=variables, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = {"measure_chunks", "normalise", "gate_rows", "add_and_normalise", "add_to_rows"}
    assert set(done.stdout.split()) == kernels
