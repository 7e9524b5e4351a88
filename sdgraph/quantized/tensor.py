"""A quantised matrix as a tensor, so that an unmodified `nn.Linear` or `nn.Embedding` can have it as its weight."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.utils._pytree import tree_leaves, tree_map_only

from sdgraph._errors import InputError

from . import operators
from .formats import FORMATS, Parts

aten = torch.ops.aten
_NO_WRITES = "a change would be rounded into a quantised weight; keep a LoRA as an unmerged adapter"
_COMPUTE_TYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


class QuantizedWeight(Tensor):
    """It has the shape and the type of the dequantised matrix, and holds only the format's `Parts`.

    It stays quantised when it is moved, cast, or split and joined by rows, as diffusers does to convert a checkpoint.
    Any other operator gets a dequantised copy, and so does a view such as `weight.T`. Writing to the weight is an
    error, since that would round the change.
    """

    format: str
    codes: Tensor
    scale: Tensor | None
    block_scales: Tensor | None

    def __new__(cls, format: str, parts: Parts, dtype: torch.dtype = torch.float32) -> QuantizedWeight:
        shape, device = FORMATS[format].shape_of(parts.codes.shape), parts.codes.device
        with torch.inference_mode(False):  # otherwise, slicing an ordinary weight in inference mode would fail
            weight: Any = Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=device)
        weight.format, (weight.codes, weight.scale, weight.block_scales) = format, parts
        return weight

    @property
    def parts(self) -> Parts:
        return Parts(self.codes, self.scale, self.block_scales)

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return sum(part.nbytes for part in self.parts if part is not None)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"QuantizedWeight({self.format}, {tuple(self.shape)}, {self.dtype}, {self.device})"

    def __tensor_flatten__(self) -> tuple[list[str], tuple[str, torch.dtype]]:
        return [name for name in Parts._fields if getattr(self, name) is not None], (self.format, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], context: Any, size: Any, stride: Any) -> QuantizedWeight:
        return QuantizedWeight(context[0], Parts(**parts), context[1])

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        return operators.dequantize(*self.parts, self.format, dtype or self.dtype)

    def _linear(self, x: Tensor, bias: Tensor | None = None) -> Tensor:
        if FORMATS[self.format].is_int8 and self.scale is not None:
            return operators.int8_linear(x, self.codes, self.scale, bias, FORMATS[self.format].rotation)
        return functional.linear(x, self.dequantize(x.dtype), bias)

    def _rows(self, which: slice | Tensor) -> QuantizedWeight:
        return QuantizedWeight(self.format, self.parts.rows(which), self.dtype)

    def _with_parts(self, change: Any, dtype: torch.dtype | None = None) -> QuantizedWeight:
        return QuantizedWeight(self.format, tree_map_only(Tensor, change, self.parts), dtype or self.dtype)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is functional.linear and len(args) > 1 and isinstance(args[1], cls):
            return args[1]._linear(args[0], *args[2:], **kwargs or {})
        if func is Tensor.__setitem__ and isinstance(args[0], cls):
            raise InputError(_NO_WRITES)
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        if func._schema.is_mutable and any(isinstance(x, cls) for x in tree_leaves((args[0], kwargs.get("out")))):
            raise InputError(_NO_WRITES)
        if (result := _kept_quantized(func, args, kwargs)) is not None:
            return result
        # In inference mode, operators such as `chunk` and `to` arrive here before torch has decomposed them.
        if (result := func.decompose(*args, **kwargs)) is not NotImplemented:
            return result
        args, kwargs = tree_map_only(cls, cls.dequantize, (args, kwargs))
        return func(*args, **kwargs)


def _kept_quantized(func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Return an operator's result if it doesn't need the whole matrix dequantised, or else None."""
    if func is aten.cat.default:
        return _joined(args[0]) if args[1:] in ((), (0,)) else None
    weight, schema = args[0], func._schema.arguments
    if not isinstance(weight, QuantizedWeight) or any(isinstance(x, QuantizedWeight) for x in tree_leaves(args[1:])):
        return None
    named = {one.name: one.default_value for one in schema} | dict(
        zip((one.name for one in schema), args, strict=False)
    )
    named |= kwargs
    if func in (aten.detach.default, aten.alias.default):
        return weight._with_parts(lambda part: part)
    if func is aten.clone.default:
        return weight._with_parts(Tensor.clone)
    if func is aten._to_copy.default and (dtype := named["dtype"] or weight.dtype) in _COMPUTE_TYPES:
        device = named["device"] or weight.device
        return weight._with_parts(lambda part: part.to(device, non_blocking=named["non_blocking"]), dtype)
    if func is aten.embedding.default:
        indices = named["indices"]
        return weight._rows(indices.flatten()).dequantize().reshape(*indices.shape, weight.shape[1])
    if func is aten.index_select.default and named["dim"] == 0:
        return weight._rows(named["index"])
    if func is aten.slice.Tensor and (named["dim"], named["step"]) == (0, 1):
        rows = range(len(weight))[named["start"] : named["end"]]
        return weight._rows(slice(rows.start, rows.stop))
    if func in (aten.split.Tensor, aten.split_with_sizes.default) and named["dim"] == 0:
        sizes = [len(piece) for piece in func(torch.empty(len(weight), device="meta"), args[1])]
        return [weight._rows(slice(*ends)) for ends in itertools.pairwise([0, *itertools.accumulate(sizes)])]
    return None


def _joined(weights: Sequence[Any]) -> QuantizedWeight | None:
    if len(weights) == 1:  # diffusers' conversions do this, and a copy would take the weight out of its mapped file
        return weights[0].detach()
    forms = {isinstance(w, QuantizedWeight) and (w.format, w.shape[1], w.scale is None) for w in weights}
    if len(forms) > 1 or (first := weights[0]).block_scales is not None:
        return None
    scale = None if first.scale is None else torch.cat([w.scale.reshape(-1, 1).expand(len(w), 1) for w in weights])
    return QuantizedWeight(first.format, Parts(torch.cat([w.codes for w in weights]), scale), first.dtype)
