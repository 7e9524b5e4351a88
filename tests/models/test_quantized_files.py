"""Quantised files: those that other programs write, those that `sdgraph quantize` writes, and damaged ones."""

import json
import random
import struct

import gguf
import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph import InputError
from sdgraph.cli import quantize as command
from sdgraph.cli.main import main
from sdgraph.models import quantize
from sdgraph.models.checkpoint import read_weights
from sdgraph.quantized.formats import FORMATS
from sdgraph.quantized.tensor import QuantizedWeight
from tests import reference
from tests.quantized.layers import KITCHEN, error, in_kitchen, matrix, quantized

LAYER = "blocks.0.attn.qkv"
WEIGHTS = {
    f"{LAYER}.weight": matrix(144, 512).bfloat16(),
    f"{LAYER}.bias": matrix(1, 144)[0].bfloat16(),
    "blocks.0.narrow.weight": matrix(64, 320).half(),
    "blocks.0.odd.weight": matrix(40, 50),
    "patch_embedding.weight": matrix(6, 32).view(6, 4, 2, 2, 2).half(),
    "head.weight": matrix(64, 256).half(),
    "steps": torch.tensor(7),
}


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(["quantize", *map(str, arguments)])
    return stop.value.code


@pytest.fixture
def source(tmp_path):
    save_file(WEIGHTS, path := tmp_path / "model.safetensors", {"modelspec.title": "a model"})
    return path


def marker(**settings):
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)


def write_gguf(path, data, kind, **values):
    writer = gguf.GGUFWriter(path, "flux")
    for name, value in values.items():
        writer.add_array(name, value)
    writer.add_tensor("blocks.0.a.weight", data, raw_dtype=kind)
    writer.add_tensor("blocks.0.a.bias", np.ones(8, np.float32))
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()
    return path


@pytest.fixture
def q8_file(tmp_path):
    kind = gguf.GGMLQuantizationType.Q8_0
    return write_gguf(tmp_path / "a.gguf", gguf.quantize(matrix(64, 64).numpy(), kind), kind, words=["a", "é"])


def test_the_command_offers_every_format():
    assert {*command.GGUF_FORMATS, *command.COMFY_FORMATS} ^ set(FORMATS) == {"int8_convrot64", "int8_convrot16"}


@pytest.mark.parametrize("format", command.GGUF_FORMATS)
def test_the_gguf_package_reads_what_is_written(source, format, capsys):
    assert run(source, target := source.with_suffix(".gguf"), "--format", format.upper()) == 0
    assert "100%" in capsys.readouterr().err
    theirs, ours = {tensor.name: tensor for tensor in gguf.GGUFReader(target).tensors}, read_weights(target)
    assert theirs[f"{LAYER}.weight"].tensor_type.name == format.upper() and ours.keys() == WEIGHTS.keys()
    assert theirs["blocks.0.narrow.weight"].tensor_type.name == ("Q8_0" if format.endswith("k") else format.upper())
    for key, weight in WEIGHTS.items():
        values = torch.tensor(gguf.dequantize(theirs[key].data, theirs[key].tensor_type)).view(weight.shape)
        assert torch.equal(ours[key].float() * 1, values.view(ours[key].shape)) and len(theirs[key].shape) <= 4
        expected = quantized(weight, ours[key].format) * 1 if isinstance(ours[key], QuantizedWeight) else weight
        assert error(values, expected) < 0.003 and ours[key].shape == (weight.shape or (1,))


@pytest.mark.parametrize("format", command.COMFY_FORMATS)
def test_comfy_kitchen_reads_what_is_written(source, format):
    assert run(source, target := source.with_name("small.safetensors"), "--format", format) == 0
    written, ours, theirs = (
        load_file(target),
        read_weights(target),
        in_kitchen(WEIGHTS[f"{LAYER}.weight"].float(), format),
    )
    for key, tensor in theirs.state_dict(f"{LAYER}.weight").items():
        assert (written[key].dtype, written[key].shape) == (tensor.dtype, tensor.shape)
        tensor.copy_(written[key])
    assert error(ours[f"{LAYER}.weight"].dequantize(), theirs.dequantize()) < 1e-6
    assert error(theirs.dequantize(), WEIGHTS[f"{LAYER}.weight"]) < 0.11 and ours.keys() == WEIGHTS.keys()
    assert torch.equal(written["head.weight"], WEIGHTS["head.weight"]) and b"a model" in target.read_bytes()


def test_a_quantised_file_is_quantised_again_with_its_vocabulary(q8_file):
    assert run(q8_file, target := q8_file.with_name("b.gguf"), "--format", "q5_1") == 0
    fields = gguf.GGUFReader(target).fields
    assert (fields["words"].contents(), fields["general.architecture"].contents()) == (["a", "é"], "flux")
    assert error(read_weights(target)["blocks.0.a.weight"].dequantize(), matrix(64, 64)) < 0.05


@pytest.mark.parametrize("name, format", [("out.gguf", "q4_k"), ("out.safetensors", "int8")])
@pytest.mark.parametrize("fault, status", [(KeyboardInterrupt(), 1), (OSError(28, "No space left on device"), 2)])
def test_no_half_file_is_left(source, name, format, fault, status, monkeypatch):
    def fail(*given):
        raise fault

    monkeypatch.setattr(quantize, "release_pages", fail)
    (target := source.with_name(name)).write_text("an earlier file")
    assert run(source, target, "--format", format, "--overwrite") == status
    assert sorted(source.parent.iterdir()) == [source, target] and target.read_text() == "an earlier file"


@pytest.mark.parametrize(
    "target, format, message",
    [
        ("model.safetensors", "int8", "same file"),
        ("taken.gguf", "q8_0", "--overwrite"),
        ("out.safetensors", "q8_0", "out.gguf"),
        ("out.gguf", "iq2_xs", "'iq2_xs' is not one of"),
        ("no/out.gguf", "q8_0", "No such file"),
    ],
)
def test_a_wrong_command_is_refused(source, target, format, message, capsys):
    source.with_name("taken.gguf").touch()
    assert run(source, source.parent / target, "--format", format) == 2 and message in capsys.readouterr().err
    assert load_file(source).keys() == WEIGHTS.keys()


@pytest.mark.parametrize("value, message", [(torch.nan, "NaN"), (1e9, "too large")])
def test_values_that_a_format_cannot_hold_are_refused(tmp_path, value, message, capsys):
    save_file({"blocks.0.a.weight": torch.full((32, 32), value)}, path := tmp_path / "a.safetensors")
    assert run(path, tmp_path / "a.gguf", "--format", "q8_0") == 2 and message in capsys.readouterr().err
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("format", KITCHEN)
@pytest.mark.parametrize("place", ["tensor", "metadata"])
def test_comfyuis_files(tmp_path, format, place):
    theirs, rotation = in_kitchen(matrix(144, 512), format), FORMATS[format].rotation
    name = {"int8": "int8_tensorwise", "fp8_": f"float8_{format[4:].replace('e4m3', 'e4m3fn')}"}.get(format[:4], format)
    settings = {"format": name} | ({"convrot": True, "convrot_groupsize": rotation} if rotation else {})
    tensors = theirs.state_dict("model.diffusion_model.a.weight") | {
        "model.diffusion_model.a.input_scale": torch.ones(())
    }
    tensors |= {"model.diffusion_model.a.comfy_quant": marker(**settings)} if place == "tensor" else {}
    notes = {"_quantization_metadata": json.dumps({"layers": {"a": settings}})} if place == "metadata" else None
    save_file(tensors, path := tmp_path / "a.safetensors", notes)
    (weight,) = read_weights(path).values()
    assert weight.format == format and error(weight.dequantize(), theirs.dequantize()) < 1e-6


def test_older_fp8_files_with_and_without_scales(tmp_path):
    codes, filters = (matrix(8, 36) * 40).to(torch.float8_e4m3fn), matrix(8, 36).view(8, 4, 3, 3).to(torch.float8_e5m2)
    tensors = {"a.weight": codes, "a.scale_weight": torch.tensor(0.025), "a.scale_input": torch.ones(())}
    tensors |= {
        "b.weight": codes.clone(),
        "b.bias": codes[0].clone(),
        "c.weight": filters,
        "scaled_fp8": codes[1, :2].clone(),
    }
    save_file(tensors, path := tmp_path / "a.safetensors")
    expected = {
        "a.weight": codes.float() * 0.025,
        "b.weight": codes.float(),
        "b.bias": codes[0].float(),
        "c.weight": filters.float(),
    }
    torch.testing.assert_close({key: value * 1 for key, value in read_weights(path).items()}, expected)


CODES = torch.zeros(8, 256, dtype=torch.int8)


@pytest.mark.parametrize(
    "parts, message",
    [
        ({"comfy_quant": marker(format="svdquant_w4a4")}, "as svdquant_w4a4, which sdgraph can't read"),
        ({"comfy_quant": marker(format="int8_tensorwise", convrot=True, convrot_groupsize=48)}, "groups of 48"),
        ({"comfy_quant": marker(format="int8_tensorwise")}, "no scale"),
        ({"comfy_quant": marker(format="int8_tensorwise"), "weight_scale": torch.ones(7, 1)}, "8 rows"),
        ({"comfy_quant": marker(format="nvfp4"), "weight": CODES.byte(), "weight_scale": CODES.byte()}, "block scales"),
        ({"comfy_quant": marker(format="int8_tensorwise")[:-1]}, "doesn't parse"),
        ({"weight_scale": torch.ones(8, 1)}, "doesn't say in which"),
    ],
)
def test_an_unknown_or_inconsistent_layer_is_refused(tmp_path, parts, message):
    save_file({f"a.{name}": tensor for name, tensor in ({"weight": CODES} | parts).items()}, tmp_path / "a.safetensors")
    with pytest.raises(InputError, match=message):
        read_weights(tmp_path / "a.safetensors")


@pytest.mark.parametrize("name, row_bytes", [("IQ4_XS", 136), ("Q8_K", 292), ("NVFP4", 144)])
def test_an_unsupported_gguf_type_is_named(tmp_path, name, row_bytes):
    path = write_gguf(tmp_path / "a.gguf", np.zeros((8, row_bytes), np.uint8), gguf.GGMLQuantizationType[name])
    with pytest.raises(InputError, match=f"as {name}, which sdgraph can't read"):
        read_weights(path)


def test_a_cut_gguf_file_is_refused(q8_file):
    whole = q8_file.read_bytes()
    for size in (*range(4, 300, 7), len(whole) - 1):
        q8_file.write_bytes(whole[:size])
        with pytest.raises(InputError, match="truncated"):
            read_weights(q8_file)


def test_a_damaged_gguf_header_allocates_nothing(q8_file):
    whole, rng, refused = q8_file.read_bytes(), random.Random(0), 0
    for place in range(4, 230):
        number = struct.pack("<I", rng.choice([0, 1, 33, 1 << 20, (1 << 32) - 1]))
        (path := q8_file.with_name(f"{place}.gguf")).write_bytes(whole[:place] + number + whole[place + 4 :])
        try:
            assert sum(weight.nbytes for weight in read_weights(path).values()) < len(whole)
        except InputError:
            refused += 1
    assert refused > 100


@pytest.mark.parametrize("name, format", [("sd.gguf", "q8_0"), ("sd.safetensors", "fp8_e4m3")])
def test_a_quantised_checkpoint_draws_what_its_unpacked_weights_draw(checkpoint, tmp_path, name, format):
    assert run(checkpoint("sd1"), tmp_path / name, "--format", format) == 0
    weights = read_weights(tmp_path / name)
    assert sum(isinstance(weight, QuantizedWeight) for weight in weights.values()) > 10
    save_file({key: weight * 1 for key, weight in weights.items()}, tmp_path / "plain.safetensors")
    first, second = (
        sdgraph.load(tmp_path / file, reference.config("sd1"), device="cpu", use_graph=False)(
            steps=2, height=64, width=64
        )
        for file in (name, "plain.safetensors")
    )
    assert first[0].tobytes() == second[0].tobytes()
