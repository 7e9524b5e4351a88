"""Products in 16 bits: close to float32, never overflowing, and named in the report."""

import copy
import functools

import diffusers
import numpy as np
import pytest
import skimage.data
import torch
from hypothesis import example, given
from hypothesis import strategies as st
from torch import nn
from torch.nn import functional

import sdgraph
from sdgraph.host.paths import bundled
from sdgraph.runtime.check import Check
from sdgraph.runtime.checked_range import CheckedRange
from sdgraph.runtime.targets.cpu import fast_reference
from sdgraph.runtime.targets.cpu.device import CpuDevice
from sdgraph.runtime.targets.cpu.kernels import calibration, library, operators, stored
from tests import reference
from tests.census import unets
from tests.runtime.passes.test_passes import batches, layouts, noise

needs_int16 = pytest.mark.usefixtures("int16")
depths = st.sampled_from([32, 33, 77, 320, 321, 700])


@pytest.fixture
def int16():
    if CpuDevice().coarse_products(torch.bfloat16) != "int16":
        pytest.skip("int16 isn't fastest here")


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def linear(x, weight):
    return operators.linear(x, operators.pack_linear(weight, "int16"), None, len(weight))


def conv(x, weight, side=4):
    return operators.winograd_conv(x, operators.pack_winograd(weight, side, "int16"), None, len(weight))


@pytest.mark.usefixtures("kernels")
class TestKernels:
    @staticmethod
    @given(st.integers(1, 230), depths, st.integers(8, 700), layouts)
    def test_linear(rows, depth, outputs, layout):
        x, weight = noise(rows, depth, layout=layout), noise(outputs, depth, layout=layout).flip(0)
        assert 0 < error(linear(x, weight), x @ weight.T) < 4e-4

    @staticmethod
    @given(batches, depths, st.integers(1, 37), st.integers(3, 21), st.sampled_from([2, 4]), layouts)
    @example(3, 64, 35, 70, 4, "dense")  # each thread takes chunks of its own
    def test_winograd(batch, channels, outputs, height, side, layout):
        x, weight = noise(batch, channels, height, 19, layout=layout), noise(outputs, channels, 3, 3).flip(0)
        assert error(conv(x, weight, side), functional.conv2d(x, weight, padding=1)) < 1.5e-3

    @staticmethod
    @given(batches, st.integers(8, 150), st.sampled_from([32, 77, 193, 450]), depths, st.sampled_from([0.01, 1, 6]))
    def test_attention(heads, queries, keys, size, sharpness):
        q, k, v = (
            noise(1, heads, queries, size) * sharpness,
            noise(1, heads, keys, size).flip(2),
            noise(heads, keys, size),
        )
        expected = functional.scaled_dot_product_attention(q, k, v[None])
        assert error(operators.attention(q, k, v[None], size**-0.5, "int16"), expected) < 3e-3

    @staticmethod
    @pytest.mark.parametrize("size", [1e-25, 1e-17, 1, 6e4, 1e12])
    @pytest.mark.parametrize("pattern", ["equal", "alternating", "one value", "two values", "outliers", "zero rows"])
    @pytest.mark.parametrize("depth", [32, 320, 5120])
    def test_no_sum_overflows(depth, pattern, size):
        """A row times itself is the largest sum that there can be."""
        places = torch.arange(depth)
        rows = {
            "equal": torch.ones(4, depth),
            "alternating": (-1.0) ** places.expand(4, -1),
            "one value": torch.eye(4, depth),
            "two values": (places % 16 == 0).float().expand(4, -1) * (places < 32),
            "outliers": noise(4, depth) * torch.where(places % 97 == 0, 1e4, 1),
            "zero rows": noise(4, depth) * torch.tensor([[0], [1], [0], [1]]),
        }[pattern]
        assert error(linear(rows * size, rows), (rows.double() * size) @ rows.double().T) < 4e-4
        x, weight = (rows[0] + rows[1]).expand(1, 8, 8, -1).movedim(-1, 1), rows[..., None, None].expand(-1, -1, 3, 3)
        assert error(conv(x * size, weight), functional.conv2d(x.double() * size, weight.double(), padding=1)) < 3e-3

    @staticmethod
    @pytest.mark.parametrize("depth", [32, 34, 38, 331, 700])
    def test_a_row_gives_the_same_bits_wherever_it_is_in_a_tile(depth):
        """On AMD's processors, only some rows of a tile add the operands before they multiply them (inner_product.h).
        The row's largest value meets each column's largest one in such a sum, which must not overflow."""
        row, weight = noise(1, depth), noise(depth, depth) + 1e3 * torch.eye(depth)
        row[0, 4] = 1e3
        x, as_stored = row.expand(23, -1), (weight, None, None, "f32", False)
        unpacked = stored.stored_linear(stored.pack_tokens([x], 0, "int16"), as_stored, None, (23, depth), "int16")
        for result in (linear(x, weight), unpacked):
            assert torch.equal(result, result[:1].expand_as(result))
            assert error(result[0, 4], row[0] @ weight[4]) < 4e-4

    @staticmethod
    def test_even_attention_over_equal_values_does_not_overflow():
        q, v = torch.zeros(1, 1, 8, 64), torch.full((1, 1, 384, 64), 6e4)
        assert error(operators.attention(q, v, v, 1.0, "int16"), v[:, :, :8]) < 3e-4


def block():
    return nn.Sequential(nn.Conv2d(64, 64, 3, padding=1), nn.SiLU(), nn.Conv2d(64, 32, 1), nn.Linear(32, 48)).eval()


def arithmetic(runner):
    return [stage["arithmetic"] for stage in runner.report()["stages"]]


@needs_int16
def test_a_runner_is_exact_unless_asked():
    net, x = block(), torch.randn(2, 64, 32, 32)
    exact, mixed = sdgraph.GraphRunner("cpu", strict=True), sdgraph.GraphRunner("cpu", strict=True, precision="mixed")
    wrapped = exact.wrap(net), mixed.wrap(net)
    assert error(wrapped[0](x), net(x)) < 1e-5 < error(wrapped[1](x), net(x)) < 1e-3
    assert arithmetic(exact) + arithmetic(mixed) == ["float32", "int16"]
    assert mixed.report()["packed_bytes"] < 0.55 * exact.report()["packed_bytes"]
    with pytest.raises(sdgraph.InputError, match="choose full or mixed"):
        sdgraph.GraphRunner("cpu", precision="bf16")


@needs_int16
@pytest.mark.parametrize("value", [torch.nan, torch.inf, -torch.inf, 3e38])
@pytest.mark.parametrize("where", ["input", "weight"])
def test_nan_and_infinity_come_out_as_in_eager(where, value):
    net, x = nn.Conv2d(64, 64, 3, padding=1).eval(), torch.randn(1, 64, 16, 16)
    fast = sdgraph.GraphRunner("cpu", strict=True, precision="mixed").wrap(net)
    fast(x)
    (x if where == "input" else net.weight)[0, 3, 1, 1] = value
    torch.testing.assert_close(fast(x), net(x), equal_nan=True)


@needs_int16
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_a_half_module_gets_the_kernels_and_is_no_less_accurate(dtype):
    net, runner = unets.unet(block_out_channels=(64, 64)).eval().to(dtype), sdgraph.GraphRunner("cpu", strict=True)
    x, context = torch.randn(2, 4, 16, 16).to(dtype), torch.randn(2, 7, 16).to(dtype)
    exact = copy.deepcopy(net).float()(x.float(), 501, context.float()).sample
    result = runner.wrap(net)(x, 501, context).sample
    assert result.dtype == dtype and arithmetic(runner) == ["int16"]
    assert error(result, exact) < error(net(x, 501, context).sample, exact)


@needs_int16
def test_a_stage_that_int16_is_too_coarse_for_stays_on_its_backend_in_float32():
    net, x, runner = block(), torch.randn(2, 64, 32, 32), sdgraph.GraphRunner("cpu", precision="mixed")

    def residue(x):
        return net(x) - net(x * 1.01)

    assert error(runner.wrap(residue)(x), residue(x)) < 5e-4 and arithmetic(runner) == ["float32"]
    assert [(entry["from"], entry["to"]) for entry in runner.report()["fallbacks"]] == [("fx in int16", "fx")]


@needs_int16
@pytest.mark.skipif(not torch.ops.mkldnn._is_mkldnn_bf16_supported(), reason="oneDNN has no bfloat16 here")
@pytest.mark.parametrize("speed, chosen", [(1.0, "int16"), (6.0, "bfloat16")])
def test_with_a_matrix_unit_timing_chooses_for_a_bfloat16_module_only(speed, chosen, monkeypatch, empty_cache):
    measure = calibration._measure_bfloat16
    monkeypatch.setattr(calibration, "has_matrix_unit", lambda: True)
    monkeypatch.setattr(calibration, "_measured", {})
    monkeypatch.setattr(calibration, "_measure_bfloat16", lambda: measure() and speed)
    runner, x = sdgraph.GraphRunner("cpu", strict=True, precision="mixed"), torch.randn(2, 64, 32, 32)
    runner.wrap(block().bfloat16())(x.bfloat16())
    runner.wrap(block())(x)
    assert arithmetic(runner) == [chosen, "int16"]


def test_without_the_kernels_mixed_is_float32(monkeypatch):
    monkeypatch.setenv("SDGRAPH_NATIVE", "0")
    runner, net = sdgraph.GraphRunner("cpu", strict=True, precision="mixed"), block()
    x = torch.randn(2, 64, 32, 32)
    assert error(runner.wrap(net)(x), net(x)) < 1e-5 and arithmetic(runner) == ["float32"]


def test_a_variant_is_chosen_by_name_and_a_wrong_name_is_refused(monkeypatch):
    monkeypatch.setenv("SDGRAPH_KERNELS", "avx3")
    with pytest.raises(sdgraph.InputError, match="SDGRAPH_KERNELS is 'avx3', but this processor runs only .*generic"):
        sdgraph.GraphRunner("cpu")
    monkeypatch.setenv("SDGRAPH_KERNELS", name := library.supported_variants()[0])
    runner = sdgraph.GraphRunner("cpu", strict=True, precision="mixed")
    runner.wrap(block())(torch.randn(2, 64, 32, 32))
    assert runner.report()["stages"][0]["kernels"] == name


def normed_linear(gain):
    """The same function at any gain, with one outlier channel between its two layers."""
    torch.manual_seed(0)
    net = nn.Sequential(nn.LayerNorm(320), nn.Linear(320, 320)).eval()
    net[0].weight[7] *= gain
    net[1].weight[:, 7] /= gain
    return net


@needs_int16
def test_a_cached_check_counts_only_for_the_same_weights(empty_cache):
    x, seen = torch.randn(2, 77, 320), []
    for gain in (1, 10_000, 1):
        net, runner = normed_linear(gain), sdgraph.GraphRunner("cpu", precision="mixed")
        assert error(runner.wrap(net)(x), net(x)) < 5e-3
        seen += [(stage["arithmetic"], stage["check"]) for stage in runner.report()["stages"]]
    assert seen == [("int16", "passed"), ("float32", "passed"), ("int16", "cached")]


@needs_int16
@pytest.mark.parametrize("gain, chosen", [(2, "int16"), (10_000, "float32")])
def test_new_weights_are_checked_again(gain, chosen, empty_cache):
    net, runner, x = normed_linear(1), sdgraph.GraphRunner("cpu", precision="mixed"), torch.randn(2, 77, 320)
    fast = runner.wrap(net)
    fast(x)
    net.load_state_dict(normed_linear(gain).state_dict())
    assert error(fast(x), net(x)) < 5e-3 and arithmetic(runner) == [chosen]


def with_outlier(x):
    x[:, 7] *= 1e4
    return x


def nearly_cancelling(x):
    x[:, 160:] = x[:, :160] * 1.001
    return x


@needs_int16
@pytest.mark.parametrize("starts_from_cache", [False, True])
@pytest.mark.parametrize("spoil", [with_outlier, nearly_cancelling])
def test_a_later_input_keeps_the_limit(spoil, starts_from_cache, empty_cache):
    net = nn.Linear(320, 320, bias=False).eval()
    net.weight[:, 7] /= 1e4
    net.weight[:, 160:] = -net.weight[:, :160]
    for _ in range(1 + starts_from_cache):
        runner = sdgraph.GraphRunner("cpu", precision="mixed")
        fast = runner.wrap(net)
        fast(torch.randn(64, 320))
    for strike in range(3):
        assert runner.report()["fallbacks"] == [] and arithmetic(runner) == ["int16"], strike
        x = spoil(torch.randn(64, 320))
        assert error(fast(x), net(x)) < 5e-3
    assert [(entry["from"], entry["to"]) for entry in runner.report()["fallbacks"]] == [("fx in int16", "fx")]


@needs_int16
def test_each_kind_of_input_is_compared_with_eager_once(monkeypatch, empty_cache):
    compared, compare = [], Check.compare
    monkeypatch.setattr(Check, "compare", lambda *arguments: compared.append(1) or compare(*arguments))
    net = nn.Linear(320, 320, bias=False).eval()
    for _ in range(2):
        fast = sdgraph.GraphRunner("cpu", strict=True, precision="mixed").wrap(net)
        for scale in (1, 1.5, 0.01, 0.012, 1):
            fast(torch.randn(64, 320) * scale)
    assert len(compared) == 2


def decibels(left, right):
    return -10 * np.log10(np.mean((np.asarray(left, float) - np.asarray(right, float)) ** 2) + 1e-20)


@needs_int16
@pytest.mark.parametrize("model", ["demo.safetensors", "demo-eps.safetensors"])
def test_auto_is_mixed_with_graphs_and_the_demo_pictures_stay(model):
    load = functools.partial(sdgraph.load, bundled("ckpt", model), device="cpu", strict=True)
    mixed, full, eager = load(), load(precision="full"), load(use_graph=False)
    pictures = [pipe("a red circle on a white background", steps=20, n_samples=4) for pipe in (mixed, full)]
    assert decibels(*(np.stack(group) / 255 for group in pictures)) > 55
    assert [pipe.runner.report()["stages"][1]["arithmetic"] for pipe in (mixed, full)] == ["int16", "float32"]
    reference.assert_ran_on(mixed.runner.report(), "fx")
    assert "Precision: mixed int16" in pictures[0][0].info["parameters"]
    assert all("Precision: float32" in each[0].info["parameters"] for each in (pictures[1], eager(steps=1)))


@needs_int16
@pytest.mark.slow
def test_a_trained_models_pictures_stay():
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32")
    pipe.set_progress_bar_config(disable=True)

    def draw():
        return pipe(3, torch.Generator().manual_seed(0), num_inference_steps=12, output_type="np").images

    expected, runner = draw(), sdgraph.accelerate(pipe, strict=True, precision="mixed")
    assert decibels(draw(), expected) > 55 and arithmetic(runner) == ["int16"]
    assert runner.report()["stages"][0]["error_against_eager"] < 3e-3


@needs_int16
@pytest.mark.slow
def test_a_trained_unet_keeps_the_limit_on_flat_dark_and_saturated_pictures(monkeypatch):
    monkeypatch.setattr(CheckedRange, "covers", lambda *arguments: True)  # the arithmetic itself must hold
    unet = diffusers.UNet2DModel.from_pretrained("google/ddpm-cifar10-32").eval()
    runner, ramp = sdgraph.GraphRunner("cpu", strict=True, precision="mixed"), torch.linspace(-1, 1, 32)
    fast = runner.wrap(unet)
    fast(torch.randn(1, 3, 32, 32), torch.tensor([999]))
    for picture in (0, -1, 1, torch.tensor([1.0, -1, -1]).view(3, 1, 1), ramp, ramp.sign()):
        for timestep in (0, 50, 999):
            inputs = torch.zeros(1, 3, 32, 32) + picture, torch.tensor([timestep])
            assert 1e-5 < error(fast(*inputs).sample, unet(*inputs).sample) < 5e-3
    assert arithmetic(runner) == ["int16"]


@needs_int16
@pytest.mark.slow
def test_a_photograph_survives_the_trained_vae():
    vae = diffusers.AutoencoderKL.from_pretrained("stabilityai/sd-vae-ft-mse").eval()
    photograph = torch.from_numpy(skimage.data.astronaut()[::2, ::2] / 127.5 - 1).float().permute(2, 0, 1)[None]

    def round_trip(pixels):
        return vae.decode(vae.encode(pixels).latent_dist.mean).sample

    runner = sdgraph.GraphRunner("cpu", strict=True, precision="mixed")
    exact, mixed = round_trip(photograph), runner.wrap(round_trip)(photograph)
    assert 70 < decibels(mixed / 2, exact / 2) < 120 and arithmetic(runner) == ["int16"]
    assert decibels(mixed / 2, photograph / 2) > 20


@needs_int16
def test_the_png_text_names_the_arithmetic_that_ran_and_a_request_keeps_its_picture(empty_cache):
    pipe = sdgraph.load(device="cpu", strict=True, capture="never")

    def draw(mode):
        pipe.runner.capture = mode
        return pipe("a yellow circle", steps=3, height=64, width=64)[0]

    eager, first, later = draw("never"), draw("background"), draw("blocking")
    assert "Precision: float32" in eager.info["parameters"] and "Precision: mixed int16" in first.info["parameters"]
    assert first.tobytes() == later.tobytes() and first.info == later.info


@needs_int16
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("spoiled", [None, (1, 63, 0, 47), (0, 5, 20, 20)])
def test_the_checks_reference_takes_winograd_only_where_torch_confirms_it(spoiled, layout, monkeypatch):
    net, x = nn.Conv2d(64, 64, 3, padding=1), torch.randn(2, 64, 40, 48).contiguous(memory_format=layout)
    expected, winograd = net(x), operators.winograd_conv

    def with_one_wrong_value(*arguments):
        (result := winograd(*arguments))[spoiled] += 1
        return result

    if spoiled:
        monkeypatch.setattr(operators, "winograd_conv", with_one_wrong_value)
    (device := CpuDevice()).precision = "mixed"
    with device.reference_kernels():
        actual = net(x)
    assert actual.stride() == expected.stride()
    assert torch.equal(actual, expected) if spoiled else 0 < error(actual, expected) < 5e-6


@needs_int16
def test_a_library_modules_check_gets_the_faster_reference(monkeypatch, empty_cache):
    verified, convolve = [], fast_reference._verified_convolution
    monkeypatch.setattr(fast_reference, "_verified_convolution", lambda *args: verified.append(1) or convolve(*args))
    net, x = nn.Conv2d(64, 64, 3, padding=1).eval(), torch.randn(2, 64, 40, 48)
    for precision, count in [("full", 0), ("mixed", 1)]:
        sdgraph.GraphRunner("cpu", strict=True, precision=precision).wrap(net)(x)
        assert len(verified) == count


@needs_int16
def test_a_fault_of_every_winograd_kernel_still_fails_the_check(monkeypatch, empty_cache):
    pack = operators._pack
    monkeypatch.setattr(operators, "_pack", lambda name, weight, dense, *rest: pack(name, weight, dense.flip(2), *rest))
    net, x = nn.Conv2d(64, 64, 3, padding=1).eval(), torch.randn(2, 64, 40, 48)
    runner = sdgraph.GraphRunner("cpu", precision="mixed")
    assert error(runner.wrap(net)(x), net(x)) < 1e-5 and runner.report()["fallbacks"]
