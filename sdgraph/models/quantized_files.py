"""Reads the quantised weights of GGUF files and of ComfyUI's safetensors files, without copying or unpacking them."""

from __future__ import annotations

import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.formats.gguf_header import read_header
from sdgraph.formats.weight_files import can_map, metadata
from sdgraph.quantized.formats import FORMATS, INT8_BY_ROTATION, Parts
from sdgraph.quantized.tensor import QuantizedWeight

GGUF_PLAIN_TYPES = {
    **{"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16, "F64": torch.float64},
    **{"I8": torch.int8, "I16": torch.int16, "I32": torch.int32, "I64": torch.int64},
}
COMFY_NAMES = {"fp8_e4m3": "float8_e4m3fn", "fp8_e5m2": "float8_e5m2", "nvfp4": "nvfp4", "int8": "int8_tensorwise"}
_FP8_FORMATS = {torch.float8_e4m3fn: "fp8_e4m3", torch.float8_e5m2: "fp8_e5m2"}
# In a language model, `separate_files.py` applies a layer's `pre_quant_scale` to its input.
_LANGUAGE_LAYER = re.compile(r"\blayers\.\d+\.(self_attn|mlp)\.\w+_proj$")
_LARGEST_MARKER = 1 << 16
_AGAIN = "download it again"


def read_gguf(path: Path) -> dict[str, Tensor]:
    header = read_header(path)
    for name, entry in header.tensors.items():
        if entry.type not in GGUF_PLAIN_TYPES and not (entry.type.startswith("Q") and entry.type.lower() in FORMATS):
            known = ", ".join(name.upper() for name in FORMATS if name.startswith("q"))
            raise InputError(f"{path} stores {name} as {entry.type}, which sdgraph can't read. Take a file in {known}")
    content = np.memmap(path, np.uint8, mode="c") if can_map(path) else np.fromfile(path, np.uint8)
    mapped, weights = torch.from_numpy(content), {}
    for name, entry in header.tensors.items():
        data = mapped[entry.start : entry.start + entry.nbytes]
        if entry.type in GGUF_PLAIN_TYPES:
            weight = data.view(GGUF_PLAIN_TYPES[entry.type]).view(entry.shape)
        else:
            weight = QuantizedWeight(entry.type.lower(), Parts(data.view(math.prod(entry.shape[:-1]), -1)))
        # ComfyUI-GGUF's converter reshapes a weight whose rows don't fill whole blocks, and records its real shape.
        shape = header.values.get(f"comfy.gguf.orig_shape.{name}", entry.shape)
        if not isinstance(shape, (list, tuple)) or math.prod(shape) != weight.numel():
            raise InputError(f"{path} is damaged: {name} can't have the shape {shape}; {_AGAIN}")
        weights[name] = (
            weight
            if weight.shape == tuple(shape)
            else weight.dequantize().view(shape)
            if isinstance(weight, QuantizedWeight)
            else weight.view(shape)
        )
    return weights


def join_comfy_parts(path: Path, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """Replace each quantised layer's codes, scales and marker by one `QuantizedWeight`.

    A file names a layer's format in the layer's `comfy_quant` tensor, or in its own metadata. Older fp8 files have
    neither, and may call the scale `scale_weight`.
    """
    tensors, listed = dict(tensors), _listed_layers(path)
    for key in [key for key in tensors if key.endswith(".weight")]:
        layer, codes = key.removesuffix(".weight"), tensors[key]
        marker = tensors.pop(f"{layer}.comfy_quant", None)
        settings = _listed_for(layer, listed) if marker is None else _parse_marker(path, layer, marker)
        if settings is None and codes.dtype not in _FP8_FORMATS:
            if codes.dtype in (torch.int8, torch.uint8) or f"{layer}.weight_scale" in tensors:
                raise InputError(f"{path} stores {key} as {codes.dtype}, and doesn't say in which quantised format")
            if (scale := tensors.pop(f"{layer}.scale_weight", None)) is not None and bool((scale != 1).any()):
                tensors[key] = codes * scale.to(codes.dtype)
            continue
        format = _format_named(path, key, settings, codes)
        scale = tensors.pop(f"{layer}.weight_scale", tensors.pop(f"{layer}.scale_weight", None))
        parts = (
            Parts(codes, tensors.pop(f"{layer}.weight_scale_2", None), scale)
            if format == "nvfp4"
            else Parts(codes, scale)
        )
        for unused in ("input_scale", "scale_input"):  # for a GPU that rounds the layer's input to fp8 or fp4
            tensors.pop(f"{layer}.{unused}", None)
        if f"{layer}.pre_quant_scale" in tensors and not _LANGUAGE_LAYER.search(layer):
            raise InputError(f"{path} smooths the input of {key} with a pre_quant_scale, which sdgraph can't read")
        tensors[key] = _weight(path, key, format, parts)
    kept = {key: value for key, value in tensors.items() if key.rpartition(".")[2] != "scaled_fp8"}
    return {key: value.float() if value.dtype in _FP8_FORMATS else value for key, value in kept.items()}


def _listed_layers(path: Path) -> dict[str, Any]:
    try:
        return dict(json.loads(metadata(path).get("_quantization_metadata", "{}")).get("layers", {}))
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise InputError(f"{path} is damaged: its _quantization_metadata doesn't parse; {_AGAIN}") from error


def _listed_for(layer: str, listed: dict[str, Any]) -> Any:
    """Some converters list the layers without the prefix that their weights have."""
    return listed.get(layer, listed.get(layer.removeprefix("model.diffusion_model.")))


def _parse_marker(path: Path, layer: str, marker: Tensor) -> Any:
    try:
        return json.loads(marker.flatten()[:_LARGEST_MARKER].view(torch.uint8).numpy().tobytes())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is damaged: {layer}.comfy_quant doesn't parse; {_AGAIN}") from error


def _format_named(path: Path, key: str, settings: Any, codes: Tensor) -> str:
    if settings is None:
        return _FP8_FORMATS[codes.dtype]
    settings = settings if isinstance(settings, dict) else {"format": settings}
    settings = (settings["params"] if isinstance(settings.get("params"), dict) else {}) | settings
    name = str(settings.get("format"))
    format = next((ours for ours, theirs in COMFY_NAMES.items() if theirs == name), None)
    if settings.get("convrot"):
        group = settings.get("convrot_groupsize", 256)
        rotated = INT8_BY_ROTATION.get(group) if format == "int8" and isinstance(group, int) and group else None
        format, name = rotated.name if rotated else None, f"{name} rotated in groups of {group}"
    if format is None:
        known = ", ".join(COMFY_NAMES.values())
        raise InputError(f"{path} stores {key} as {name[:80]}, which sdgraph can't read. Take a file in {known}")
    return _FP8_FORMATS.get(codes.dtype, format) if format.startswith("fp8") else format


def _weight(path: Path, key: str, format: str, parts: Parts) -> Tensor:
    shape = parts.codes.shape
    if len(shape) != 2 and format.startswith("fp8"):  # such as a convolution's, or a norm's
        parts = parts._replace(codes=parts.codes.reshape(len(parts.codes) if shape else 1, -1))
    fault = FORMATS[format].fault_in(parts) or (
        parts.scale is None and not format.startswith("fp8") and "it has no scale"
    )
    if fault:
        raise InputError(f"{path} is damaged: {key} should be {format}, but {fault}; {_AGAIN}")
    codes = parts.codes if FORMATS[format].is_int8 else parts.codes.view(torch.uint8)
    tiles = None if parts.block_scales is None else parts.block_scales.view(torch.uint8)
    weight = QuantizedWeight(format, Parts(codes, parts.scale, tiles))
    return weight if len(shape) == 2 else weight.dequantize().view(shape)
