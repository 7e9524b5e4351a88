"""Users' quantised models: captured, on the kernels that read stored weights, and with no wider copy kept."""

import collections
import copy

import diffusers
import peft
import pytest
import torch
from diffusers.hooks import apply_group_offloading
from torch import nn

import sdgraph
from sdgraph.quantized import operators as quantized_operators
from sdgraph.quantized.formats import FORMATS
from sdgraph.quantized.operators import Unrounded
from sdgraph.runtime.targets.cpu.device import CpuDevice
from sdgraph.runtime.targets.cpu.kernels import operators, stored
from tests import doubles
from tests.quantized.layers import error, quantize_model

SET_UPS = [
    *(("sdgraph", name) for name in ("q4_k", "int8_convrot", "fp8_e4m3", "nvfp4")),
    *(("diffusers", name) for name in ("q4_0", "q4_k", "bf16")),
    *(("kitchen", name) for name in ("int8", "int8_convrot", "fp8_e5m2", "nvfp4")),
    ("torchao", "Int8WeightOnlyConfig"),
]


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def formats_read(monkeypatch):
    """Counts, for each format, the weights that were handed to the C kernels."""
    counts, original = collections.Counter(), stored.StoredWeight.__init__

    def counted(self, *weight):
        counts[weight[3]] += 1
        original(self, *weight)

    monkeypatch.setattr(stored.StoredWeight, "__init__", counted)
    return counts


def two_layers(dtype=torch.float32):
    return nn.Sequential(nn.Linear(256, 512), nn.GELU("tanh"), nn.Linear(512, 256, bias=False)).to(dtype).eval()


def flux(dtype=torch.float32):
    sizes = {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (8, 28, 28)}
    depths = {"num_layers": 1, "num_single_layers": 2, "num_attention_heads": 4, "attention_head_dim": 64}
    model = diffusers.FluxTransformer2DModel(**sizes, **depths).to(dtype).eval().requires_grad_(False)
    values = torch.randn(1, 256, 4), torch.randn(1, 16, 32), torch.randn(1, 32), torch.ones(1) / 4
    return model, (*(value.to(dtype) for value in values), torch.rand(256, 3) * 16, torch.zeros(16, 3))


def wrapped(model, device="cpu", **options):
    runner = sdgraph.GraphRunner(device, strict=True, **options)
    return runner, runner.wrap(model)


def counts(runner):
    (stage,) = runner.report()["stages"]
    assert runner.report()["fallbacks"] == []
    return stage["captures"], stage["replays"]


def assert_as_right_as_eager(actual, model, call, limit):
    """A model that rounds its activations is itself too far from float32 for a fixed limit."""
    with Unrounded():
        exact = model(*[tensor.float() for tensor in call])
    eager = model(*call)
    actual, eager, exact = (one if isinstance(one, torch.Tensor) else one[0] for one in (actual, eager, exact))
    assert actual.dtype == eager.dtype
    assert error(actual, eager) < limit or error(actual, exact) < 1.05 * error(eager, exact)


@pytest.mark.parametrize("library, format", SET_UPS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_kernels_read_the_stored_weights(library, format, dtype, formats_read):
    model, x = quantize_model(two_layers(dtype), library, format), torch.randn(2, 40, 256).to(dtype)
    runner, fast = wrapped(model)
    fast(x)
    assert_as_right_as_eager(fast(x := x.flip(1)), model, [x], 1e-5)
    assert counts(runner) == (1, 1) and runner.report()["packed_bytes"] < 10_000
    assert set(formats_read) == {format if format in FORMATS else "int8"}


@pytest.mark.parametrize("library, format", SET_UPS[1::3])
def test_without_a_compiler_no_wide_copy_is_kept(library, format, monkeypatch, formats_read):
    monkeypatch.setenv("SDGRAPH_NATIVE", "0")
    model, x = quantize_model(two_layers(), library, format), torch.randn(40, 256)
    runner, fast = wrapped(model)
    fast(x)
    assert_as_right_as_eager(fast(x), model, [x], 1e-5)
    assert counts(runner) == (1, 1) and runner.report()["packed_bytes"] < 10_000 and not formats_read


def test_torchaos_int8_activations():
    model, x = quantize_model(two_layers(), "torchao", "Int8DynamicActivationInt8WeightConfig"), torch.randn(40, 256)
    runner, fast = wrapped(model)
    fast(x)
    assert_as_right_as_eager(fast(x), model, [x], 1e-3)
    assert counts(runner) == (1, 1) and runner.report()["packed_bytes"] < 10_000


class Tagged(torch.Tensor):
    """As in ComfyUI-GGUF: a subclass with an attribute, whose results torch gives the same class."""


class Unusual(nn.Module):
    """Its bytes have the size of a known format, and another meaning."""

    def __init__(self, keeps_class=False):
        super().__init__()
        self.codes, self.keeps_class = (
            torch.randint(256, (256, 512), dtype=torch.uint8).as_subclass(Tagged),
            keeps_class,
        )
        self.codes.middle = 128

    def forward(self, x):
        result = nn.functional.linear(x, (self.codes.float() - self.codes.middle) / 2048)
        (plain := x[:, :256] * 0).copy_(result)
        return result if self.keeps_class else plain


def test_an_unknown_format_is_unpacked_on_every_call_by_its_own_code(formats_read):
    model, x = Unusual().eval(), torch.randn(40, 512)
    runner, fast = wrapped(model)
    for model.codes.middle in (128, 128, 100):
        assert error(fast(x), model(x)) < 1e-5
    assert counts(runner) == (2, 1) and runner.report()["packed_bytes"] == 0 and not formats_read


class Adjusted(nn.Module):
    def __init__(self, adjust, dtype):
        super().__init__()
        self.codes, self.scale = torch.randint(-127, 128, (4096, 256), dtype=torch.int8), torch.full((4096, 1), 1e-4)
        self.adjust, self.dtype = adjust, dtype

    def forward(self, x):
        return nn.functional.linear(x, self.adjust(self.codes.to(self.dtype), self.scale.to(self.dtype)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "adjust, is_int8",
    [
        (lambda codes, scale: codes * scale, True),
        (lambda codes, scale: codes * scale * 1.01, False),
        (lambda codes, scale: codes * scale.clamp(min=1e-3), False),
        (lambda codes, scale: torch.cat([codes[:-1], codes[:1]]) * scale, False),
    ],
)
def test_code_that_is_nearly_a_known_format_is_not_taken_for_it(adjust, is_int8, dtype, formats_read):
    runner, fast = wrapped(Adjusted(adjust, dtype).eval())
    fast(torch.randn(8, 256).to(dtype))
    assert counts(runner) == (1, 0) and bool(formats_read) == is_int8


def test_a_result_keeps_its_subclass():
    fast = sdgraph.GraphRunner("cpu").wrap(Unusual(keeps_class=True).eval())
    assert {type(fast(torch.randn(4, 512))) for _ in range(3)} == {Tagged}


@pytest.mark.parametrize("library, format, inner", [("sdgraph", "fp8_e4m3", "scale"), ("kitchen", "nvfp4", "_qdata")])
def test_a_change_inside_a_weight_is_followed(library, format, inner):
    model, x = quantize_model(two_layers(), library, format), torch.randn(40, 256)
    runner, fast = wrapped(model)
    before = fast(x)
    getattr(model[0].weight, inner).data.add_(1)
    assert error(fast(x), model(x)) < 1e-5 < 0.1 < error(fast(x), before) and counts(runner)[0] == 1
    model.to("cpu")  # torch swaps a subclass's contents for new objects
    setattr(model[0].weight, inner, getattr(model[0].weight, inner) + 1)
    assert error(fast(x), model(x)) < 1e-5


@pytest.mark.parametrize(
    "library, format, dtype, is_offloaded",
    [
        ("diffusers", "q4_k", torch.bfloat16, False),
        ("diffusers", "q8_0", torch.float32, True),
        ("kitchen", "int8_convrot", torch.bfloat16, False),
        ("sdgraph", "int8_convrot", torch.float32, True),
        ("layerwise", "fp8_e4m3", torch.bfloat16, False),
    ],
)
def test_a_transformer(library, format, dtype, is_offloaded, formats_read, monkeypatch):
    model, call = flux(dtype)
    unhooked = copy.deepcopy(model)
    quantize_model(model, library, format)
    if is_offloaded:
        monkeypatch.setattr("sdgraph.runtime.guards.hooks.moves_weights", lambda module: module is not model)
        apply_group_offloading(model, torch.device("cpu"), offload_type="block_level", num_blocks_per_group=1)
    runner, fast = wrapped(model, precision="mixed")
    fast(*call)
    if library == "layerwise":  # the reference can't run in float32 under the hook, which casts to bfloat16
        unhooked.load_state_dict(model.state_dict())
    assert_as_right_as_eager(fast(*call), unhooked if library == "layerwise" else model, call, 1e-3)
    (stage,) = runner.report()["stages"]
    assert stage["captured_share"] > 0.95 and runner.report()["fallbacks"] == []
    assert formats_read[format] >= 22 and runner.report()["packed_bytes"] < 1_000_000
    assert {row["class"] for row in stage["blocks"] or ()} <= {"FluxTransformerBlock", "FluxSingleTransformerBlock"}


@pytest.mark.parametrize("library, format", [("diffusers", "q4_k"), ("sdgraph", "q4_k"), ("sdgraph", "fp8_e4m3")])
def test_a_lora_runs_beside_the_weight_and_a_new_strength_captures_nothing(library, format, formats_read):
    base, x = quantize_model(two_layers(), library, format), torch.randn(40, 256)
    without = base(x)
    model = peft.inject_adapter_in_model(peft.LoraConfig(r=4, target_modules=["0"], init_lora_weights=False), base)
    runner, fast = wrapped(model.eval())
    for strength in (1.0, 0.01, -0.5):
        model[0].set_scale("default", strength)
        assert error(fast(x) - without, model(x) - without) < 1e-3  # rounding into 4 bits would lose the weak one
    assert counts(runner) == (1, 2) and formats_read[format]


def test_bfloat16_weights_get_the_kernels_with_no_room_for_copies(monkeypatch, formats_read):
    if CpuDevice().coarse_products(torch.bfloat16) is None:
        pytest.skip("torch's bfloat16 is faster here")
    monkeypatch.setenv("SDGRAPH_PACKED_MB", "0")
    heads, attention = [], operators.attention
    monkeypatch.setattr(operators, "attention", lambda *given: heads.append(given) or attention(*given))
    model, call = flux(torch.bfloat16)
    runner, fast = wrapped(model)
    assert_as_right_as_eager(fast(*call), model, call, 0)
    assert formats_read["bf16"] >= 22 and len(heads) >= 3 and runner.report()["packed_bytes"] < 300_000


@pytest.mark.parametrize("library, format", [("diffusers", "q5_k"), ("kitchen", "nvfp4"), ("sdgraph", "int8_convrot")])
@pytest.mark.parametrize("device, backend", [("cpu", "compile:aot_eager"), ("lazy", "lazy")])
def test_a_compiler_gets_the_small_weights(library, format, device, backend):
    unpacked_in_the_graph(library, format, device, backend)


def unpacked_in_the_graph(library, format, device, backend):
    model, x = quantize_model(two_layers(), library, format), torch.randn(40, 256)
    runner, fast = wrapped(model, device, backend=backend)
    fast(x)
    assert_as_right_as_eager(fast(x), model, [x], 5e-4)
    # Only a view of fp8 scales as bytes counts as a derived constant.
    assert counts(runner) == (1, 1) and runner.report()["packed_bytes"] < 20_000


@pytest.mark.simulated
@pytest.mark.parametrize("double", ["cuda", "hpu"])
def test_on_a_card_the_weights_stay_small(double, monkeypatch):
    silicon, x = doubles.simulate(double, monkeypatch).silicon, torch.randn(40, 256)
    for format in ("q4_k", "int8_convrot", "nvfp4"):
        model = quantize_model(two_layers(), "sdgraph", format)
        expected = model(x)
        runner, fast = wrapped(model.to(silicon.device), double)
        for _ in range(2):
            assert error(fast(x.to(silicon.device)).cpu(), expected) < 1e-3
        assert counts(runner) == (1, 1) and runner.report()["packed_bytes"] < 10_000
        assert runner.report()["stages"][0]["backend"] == double


def test_every_blocks_rounding_is_checked_though_only_one_runs_eagerly(monkeypatch):
    if CpuDevice().coarse_products(torch.bfloat16) is None:
        pytest.skip("int16 isn't fastest here")
    monkeypatch.setattr("sdgraph.runtime.blocks.finding._DEEP_BLOCKS", 2)
    monkeypatch.setattr("sdgraph.runtime.blocks.finding._DEEP_PARAMETERS", 1)
    model, x = nn.Sequential(*(two_layers() for _ in range(4))).eval(), torch.randn(40, 256)
    model[2][2].weight[7] *= (
        1e4  # an outlier that the last block ignores, and that costs its neighbours their precision
    )
    model[3][0].weight[:, 7] = 0
    expected, eager_layers = quantize_model(model, "sdgraph", "fp8_e5m2")(x), []
    monkeypatch.setattr(quantized_operators, "rows_at_once", lambda columns: eager_layers.append(columns) or 1024)
    runner = sdgraph.GraphRunner("cpu", precision="mixed")
    assert error(runner.wrap(model)(x), expected) < 5e-3
    (fallback,) = runner.report()["fallbacks"]
    assert (
        "int16" in fallback["error"] and len(eager_layers) == 4
    )  # the first block's, and those of the one that failed
