"""Quantised weights as each library has them."""

import importlib
import sys
from pathlib import Path

import gguf
import pytest
import torch
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import nn

from sdgraph.quantized.formats import FORMATS
from sdgraph.quantized.tensor import QuantizedWeight

GGML = [name for name in FORMATS if name.startswith("q")]
KITCHEN = {
    "int8": ("TensorWiseINT8Layout", {"per_channel": True}),
    "int8_convrot": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True}),
    "int8_convrot64": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True, "convrot_groupsize": 64}),
    "int8_convrot16": ("TensorWiseINT8Layout", {"per_channel": True, "convrot": True, "convrot_groupsize": 16}),
    "fp8_e4m3": ("TensorCoreFP8Layout", {}),
    "fp8_e5m2": ("TensorCoreFP8Layout", {"dtype": torch.float8_e5m2}),
    "nvfp4": ("TensorCoreNVFP4Layout", {}),
}


def error(actual, expected):
    return float((actual.double() - expected.double()).norm() / expected.double().norm())


def matrix(rows, columns, seed=0):
    """Its rows differ in size, and a few values are far larger than the rest, as in a trained layer."""
    generator = torch.Generator().manual_seed(seed)
    values = torch.randn(rows, columns, generator=generator) * (0.5 + torch.rand(rows, 1, generator=generator))
    return values * torch.where(torch.rand(rows, columns, generator=generator) < 0.002, 6, 1) / columns**0.5


def quantized(weight, format, dtype=torch.float32):
    return QuantizedWeight(format, FORMATS[format].quantize(weight), dtype)


def in_kitchen(weight, format):
    from comfy_kitchen.tensor import QuantizedTensor

    layout, options = KITCHEN[format]
    return QuantizedTensor.from_float(weight, layout, **options)


def import_torchao():
    sys.path.append(str(Path(sys.prefix, "aside")))  # where the Makefile installs it
    try:
        pytest.importorskip("torchao")
        return importlib.import_module("torchao.quantization")
    finally:
        sys.path.pop()


def _ours(layer, format):
    return nn.Parameter(quantized(layer.weight, format, layer.weight.dtype), requires_grad=False)


def _diffusers(layer, format):
    layer.__class__, layer.compute_dtype = GGUFLinear, layer.weight.dtype
    codes = FORMATS[format].quantize(layer.weight).codes
    return GGUFParameter(codes, quant_type=gguf.GGMLQuantizationType[format.upper()])


def _kitchen(layer, format):
    return nn.Parameter(in_kitchen(layer.weight.detach(), format), requires_grad=False)


@torch.no_grad()
def quantize_model(model, library, format):
    layers = [layer for layer in model.modules() if type(layer) is nn.Linear and layer.in_features % 256 == 0]
    if library == "torchao":
        torchao = import_torchao()
        torchao.quantize_(model, getattr(torchao, format)(), lambda layer, _: layer in layers)
    elif library == "layerwise":
        model.enable_layerwise_casting(FORMATS[format].file_dtype, model.dtype)
    else:
        for layer in layers:
            layer.weight = {"sdgraph": _ours, "diffusers": _diffusers, "kitchen": _kitchen}[library](layer, format)
    return model
