"""Each format against its makers' own library."""

import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFParameter, dequantize_gguf_tensor
from torch.nn import functional

from sdgraph import InputError
from sdgraph.quantized import bits, operators
from sdgraph.quantized.formats import FORMATS, Parts
from sdgraph.quantized.tensor import QuantizedWeight
from tests.quantized.layers import GGML, KITCHEN, error, in_kitchen, matrix, quantized


def test_every_format_has_a_reference():
    assert set(FORMATS) == {*GGML, *KITCHEN, "f16", "bf16"}


@pytest.mark.filterwarnings("ignore:invalid value")
@pytest.mark.parametrize("name", GGML)
def test_any_bytes_decode_as_in_gguf_and_in_diffusers(name):
    kind, format = gguf.GGMLQuantizationType[name.upper()], FORMATS[name]
    codes = torch.randint(256, (40, 3 * format.block_bytes), generator=torch.Generator().manual_seed(0)).byte()
    expected = torch.from_numpy(gguf.dequantize(codes.numpy(), kind))
    finite = expected.isfinite()
    for is_portable in (False, True):
        actual = format.dequantize(Parts(codes), is_portable=is_portable)
        assert torch.equal(actual.isfinite(), finite) and torch.equal(actual[finite], expected[finite])
    in_half = dequantize_gguf_tensor(GGUFParameter(codes, quant_type=kind)).float()
    torch.testing.assert_close(format.dequantize(Parts(codes), True), in_half, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["q8_0", "q4_0", "q4_1", "q5_0", "q5_1"])
def test_quantising_loses_no_more_than_ggufs_own_code(name):
    weight, kind = matrix(64, 512), gguf.GGMLQuantizationType[name.upper()]
    theirs = torch.from_numpy(gguf.dequantize(gguf.quantize(weight.numpy(), kind), kind))
    assert error(quantized(weight, name).dequantize(), weight) <= error(theirs, weight)


@pytest.mark.parametrize("name, code_bits", [("q2_k", 2), ("q3_k", 3), ("q4_k", 4), ("q5_k", 5), ("q6_k", 6)])
def test_a_k_quant_loses_what_its_bits_allow(name, code_bits):
    """The gguf package can't write these. The limit is the error of even steps over 4.5 standard deviations."""
    weight = torch.randn(64, 512, generator=torch.Generator().manual_seed(0)) * 0.02
    assert error(quantized(weight, name).dequantize(), weight) < 4.5 / 2**code_bits / 12**0.5


@pytest.mark.parametrize("name", FORMATS)
@pytest.mark.parametrize("value", [0.0, 0.25, -0.25])
def test_a_constant_matrix_survives(name, value):
    weight = torch.full((16, 256), value)
    torch.testing.assert_close(quantized(weight, name).dequantize(), weight, rtol=0.02, atol=0)


@pytest.mark.parametrize("name", GGML)
def test_values_that_are_all_positive(name):
    weight = torch.linspace(1.0, 1.1, 32).repeat(2, 8)
    assert error(quantized(weight, name).dequantize(), weight) < 0.035


@pytest.mark.parametrize("name", KITCHEN)
def test_comfy_kitchen_reads_and_writes_the_same_values(name):
    weight = matrix(144, 768)
    theirs = in_kitchen(weight, name)
    parts = Parts(theirs._qdata, theirs.params.scale, getattr(theirs.params, "block_scale", None))
    assert FORMATS[name].fault_in(parts) is None
    assert error(FORMATS[name].dequantize(parts), theirs.dequantize()) < 1e-6
    ours = quantized(weight, name)
    assert error(FORMATS[name].dequantize(ours.parts, is_portable=True), ours.dequantize()) < 1e-6
    assert (ours.codes.view(torch.uint8) != theirs._qdata.view(torch.uint8)).float().mean() < 1e-3


@pytest.mark.parametrize("name", [name for name in KITCHEN if FORMATS[name].is_int8])
def test_the_int8_product_is_comfy_kitchens(name):
    x, bias, theirs = matrix(33, 768, seed=1), torch.linspace(-0.1, 0.1, 48), in_kitchen(matrix(48, 768), name)
    operands, expected = (x, theirs._qdata, theirs.params.scale, bias), functional.linear(x, theirs, bias)
    for product in (operators.int8_linear, operators.portable_int8_linear):
        assert error(product(*operands, FORMATS[name].rotation), expected) < 1e-4
    with operators.Unrounded():
        assert error(functional.linear(x, theirs, bias), x @ theirs.dequantize().T + bias) < 1e-6


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float8_e4m3fn, torch.float8_e5m2])
def test_every_small_float_is_computed_from_its_bits(dtype):
    data = torch.arange(256**dtype.itemsize).to(torch.int16 if dtype.itemsize == 2 else torch.uint8).view(torch.uint8)
    expected = data.view(dtype).float().nan_to_num(torch.nan, torch.nan, torch.nan)
    torch.testing.assert_close(bits.read_floats(data, dtype, True), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("name", ["q4_k", "int8_convrot", "fp8_e4m3", "nvfp4"])
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_weight_stays_quantised_through_a_checkpoints_conversion(name, mode):
    weight = quantized(matrix(384, 256), name)
    values, ids = weight.dequantize(), torch.tensor([[383, 0], [130, 130]])
    with mode():
        pieces = [*weight.chunk(3), *weight.split([48, 336]), weight[16:80], weight[-16:], weight.clone().detach()]
        wanted = [*values.chunk(3), *values.split([48, 336]), values[16:80], values[-16:], values]
        assert {type(piece) for piece in (*pieces, weight.bfloat16(), weight.to("meta"))} == {QuantizedWeight}
        assert all(torch.equal(piece.dequantize(), one) for piece, one in zip(pieces, wanted, strict=True))
        assert torch.equal(torch.cat(pieces[:2]), values[:256]) and torch.equal(weight.T * 2, values.T * 2)
        assert torch.equal(functional.embedding(ids, weight), values[ids])
        assert type(torch.cat(pieces[:2])) is (torch.Tensor if name == "nvfp4" else QuantizedWeight)
    assert torch.cat([weight]).codes.data_ptr() == weight.codes.data_ptr()
    assert weight.nbytes < 1.1 * weight.numel()


@pytest.mark.parametrize(
    "write", [lambda w: w.add_(1), lambda w: w.data.__setitem__(0, 1), lambda w: torch._foreach_add_([w], 1)]
)
def test_nothing_is_rounded_into_a_quantised_weight(write):
    with pytest.raises(InputError, match="unmerged adapter"):
        write(quantized(matrix(8, 256), "q4_k"))
