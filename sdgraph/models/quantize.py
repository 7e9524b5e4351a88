"""Writes a quantised copy of a weights file, one tensor at a time, as GGUF or as ComfyUI's safetensors."""

from __future__ import annotations

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import gguf
import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from sdgraph._errors import InputError
from sdgraph.formats.gguf_header import read_header
from sdgraph.formats.weight_files import metadata, sniff
from sdgraph.host.files import replacing
from sdgraph.quantized import comfy
from sdgraph.quantized.formats import FORMATS, HALF_FORMATS
from sdgraph.quantized.tensor import QuantizedWeight
from sdgraph.runtime.weights.weight import release_pages

from .checkpoint import Weights, read_weights
from .quantized_files import COMFY_NAMES, GGUF_PLAIN_TYPES

_SAFETENSORS_TYPES = {dtype: name for name, dtype in GGUF_PLAIN_TYPES.items()} | {
    **{torch.float8_e4m3fn: "F8_E4M3", torch.float8_e5m2: "F8_E5M2", torch.uint8: "U8", torch.bool: "BOOL"}
}
# Only the linear layers of numbered blocks are quantised. The few other weights are small, and sensitive.
_IN_BLOCK = re.compile(r"(blocks?|layers?|blk|refiner)\.\d+\..*\.weight$|middle_block\..*\.weight$")
_SENSITIVE = re.compile(r"first_stage_model\.|^vae\.|embed|relative_attention_bias|attn_rel_b")
_SHORTEST_SIDE = 32
_MOST_GGUF_AXES = 4


class _Slot(NamedTuple):
    """One tensor of the new file."""

    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return self.dtype.itemsize * torch.Size(self.shape).numel()


def quantize_file(source: Path, target: Path, format: str) -> tuple[int, int]:
    """Return how many tensors were quantised, and how many the file has. `target` appears only when it is complete."""
    weights = read_weights(source)
    chosen = {key: one for key, weight in weights.items() if (one := _format_for(key, weight, format))}
    if any(key.endswith(".pre_quant_scale") for key in weights):
        raise InputError(
            f"{source} is quantised with scales for its layers' inputs; quantise the original file instead"
        )
    if not chosen:
        raise InputError(f"{source} has no linear layer in a numbered block that {format} can store")
    with (
        replacing(target) as partial,
        tqdm(total=sum(map(Tensor.numel, weights.values())), unit=" weights", unit_scale=True) as bar,
    ):
        if format.startswith("q") or format in HALF_FORMATS.values():
            _write_gguf(partial, weights, chosen, source, bar)
        else:
            _write_safetensors(partial, weights, chosen, source, bar)
    return len(chosen), len(weights)


def _format_for(key: str, weight: Tensor, format: str) -> str | None:
    """A layer whose rows don't fill the format's blocks gets the nearest format that they do fill."""
    if not weight.is_floating_point() or weight.dim() < 2:
        return None
    if format in HALF_FORMATS.values():
        return format
    if weight.dim() != 2 or min(weight.shape) < _SHORTEST_SIDE or not _IN_BLOCK.search(key) or _SENSITIVE.search(key):
        return None
    if format == "nvfp4" and len(weight) % comfy.NVFP4_BLOCK:  # ComfyUI would pad it, which a file can't record
        return None
    candidates = [format, *(["q8_0"] if format.startswith("q") else []), *(["int8"] if FORMATS[format].is_int8 else [])]
    return next((name for name in candidates if weight.shape[1] % FORMATS[name].block == 0), None)


def _values(key: str, weight: Tensor, source: Path) -> Tensor:
    values = weight.dequantize() if isinstance(weight, QuantizedWeight) else weight
    if not all(bound.isfinite() for bound in values.aminmax()):
        raise InputError(f"{key} in {source} has NaN or infinite values, so it can't be quantised")
    return values


def _as_array(tensor: Tensor) -> np.ndarray:
    return tensor.contiguous().reshape(-1).view(torch.uint8).numpy()


def _finish(weight: Tensor, bar: tqdm) -> None:
    release_pages(weight.codes if isinstance(weight, QuantizedWeight) else weight)
    bar.update(weight.numel())


def _write_gguf(path: Path, weights: Weights, chosen: dict[str, str], source: Path, bar: tqdm) -> None:
    writer, types = gguf.GGUFWriter(path, ""), {dtype: name for name, dtype in GGUF_PLAIN_TYPES.items()}
    # Without an architecture, stable-diffusion.cpp and ComfyUI-GGUF both tell the model from its keys.
    writer.kv_data[0].clear()
    if sniff(source) == "gguf":
        _copy_gguf_values(source, writer)
    # Both programs want vectors in float32, and stable-diffusion.cpp refuses 64-bit types.
    plain = {key: w.dtype if w.dim() > 1 and w.dtype in HALF_FORMATS else torch.float32 for key, w in weights.items()}
    for key, weight in weights.items():
        name = chosen[key].upper() if key in chosen else types[plain[key]]
        block, block_bytes = gguf.GGML_QUANT_SIZES[kind := gguf.GGMLQuantizationType[name]]
        shape = tuple(weight.shape) or (1,)
        if len(shape) > _MOST_GGUF_AXES:
            shape = (-1, *shape[1 - _MOST_GGUF_AXES :])
            shape = weight.reshape(shape).shape
        if shape != weight.shape and weight.dim():
            writer.add_array(f"comfy.gguf.orig_shape.{key}", list(weight.shape))
        writer.add_tensor_info(key, shape, np.dtype(np.float32), weight.numel() // block * block_bytes, kind)
    try:
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for key, weight in weights.items():
            values = _values(key, weight, source) if key in chosen or isinstance(weight, QuantizedWeight) else weight
            stored = FORMATS[chosen[key]].quantize(values.flatten(1)).codes if key in chosen else values.to(plain[key])
            if key in chosen and values.abs().max() > torch.finfo(torch.float16).max and chosen[key] != "bf16":
                raise InputError(f"{key} in {source} has values that are too large for {chosen[key]}")
            writer.write_tensor_data(_as_array(stored))
            _finish(weight, bar)
    finally:
        writer.close()


def _copy_gguf_values(source: Path, writer: gguf.GGUFWriter) -> None:
    """A text encoder's file has its architecture and its vocabulary among these."""
    read_header(source)  # the library's reader may only be given a file that has passed this
    for name, field in gguf.GGUFReader(source).fields.items():
        if not name.startswith(("GGUF.", "comfy.gguf.orig_shape.", "general.alignment", "general.file_type")):
            writer.add_key_value(name, field.contents(), field.types[0], field.types[-1])


def _write_safetensors(path: Path, weights: Weights, chosen: dict[str, str], source: Path, bar: tqdm) -> None:
    """safetensors' own writer needs every tensor in memory at once."""
    slots = {name: slot for key, weight in weights.items() for name, slot in _slots(key, weight, chosen.get(key))}
    notes = {name: text for name, text in metadata(source).items() if name != "_quantization_metadata"}
    header: dict[str, object] = {"__metadata__": notes | {"format": "pt"}}
    starts, end = {}, 0
    for name, slot in sorted(slots.items(), key=lambda item: -item[1].dtype.itemsize):  # so that each is aligned
        starts[name], end = end, end + slot.nbytes
        header[name] = {
            "dtype": _SAFETENSORS_TYPES[slot.dtype],
            "shape": slot.shape,
            "data_offsets": (starts[name], end),
        }
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for key, weight in weights.items():
            if format := chosen.get(key):
                codes, scale, tiles = FORMATS[format].quantize(_values(key, weight, source))
                tensors = [part for part in (codes, tiles, scale, _marker(format)) if part is not None]
            else:
                tensors = [weight.dequantize() if isinstance(weight, QuantizedWeight) else weight]
            for (name, _), tensor in zip(_slots(key, weight, format), tensors, strict=True):
                file.seek(8 + len(text) + starts[name])
                file.write(_as_array(tensor).data)
            _finish(weight, bar)


def _slots(key: str, weight: Tensor, format: str | None) -> Iterator[tuple[str, _Slot]]:
    """The tensors that ComfyUI expects for a weight."""
    if format is None:
        yield key, _Slot(weight.dtype, tuple(weight.shape))
        return
    kind, (rows, columns) = FORMATS[format], weight.shape
    yield key, _Slot(kind.file_dtype, (rows, columns // kind.block * kind.block_bytes))
    if format == "nvfp4":
        yield f"{key}_scale", _Slot(torch.float8_e4m3fn, comfy.tiled_shape(rows, columns // kind.block))
    yield (
        f"{key}_scale_2" if format == "nvfp4" else f"{key}_scale",
        _Slot(torch.float32, (rows, 1) if kind.is_int8 else ()),
    )
    yield f"{key.removesuffix('.weight')}.comfy_quant", _Slot(torch.uint8, (len(_marker(format)),))


def _marker(format: str) -> Tensor:
    kind = FORMATS[format]
    settings: dict[str, object] = {"format": COMFY_NAMES["int8" if kind.is_int8 else format]}
    settings |= {"convrot": True, "convrot_groupsize": kind.rotation} if kind.rotation else {}
    return torch.tensor(list(json.dumps(settings).encode()), dtype=torch.uint8)
