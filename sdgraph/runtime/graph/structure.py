"""Splits nested arguments and results into their tensors and a hashable outline of the rest."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

Outline = tuple[Any, ...]
Tensors = Sequence[Tensor]

_TENSOR: Outline = ("tensor",)
_JSON_VALUES = (type(None), bool, int, float, str)
_VALUES = (*_JSON_VALUES, bytes, complex, enum.Enum, torch.dtype, torch.device, torch.memory_format, range)


class OpaqueValueError(TypeError):
    """A value that may hold anything, so that no graph can be keyed on it."""


def flatten(value: Any, tensors: list[Tensor]) -> Outline:
    """Append the value's tensors to `tensors` and return its outline."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        tensors.append(value)
        return _TENSOR
    kind = type(value)
    if isinstance(value, _VALUES):
        # The repr keeps 0.0 and -0.0 apart; the type does that for 1, 1.0 and True.
        return ("value", kind, repr(value), value)
    if isinstance(value, (tuple, list)):
        return ("sequence", kind, (), tuple([flatten(item, tensors) for item in value]))
    if isinstance(value, dict):
        return ("mapping", kind, tuple(value), tuple([flatten(item, tensors) for item in value.values()]))
    if dataclasses.is_dataclass(value):
        names = tuple(field.name for field in dataclasses.fields(value))
        return ("record", kind, names, tuple([flatten(getattr(value, name), tensors) for name in names]))
    raise OpaqueValueError(f"a {kind.__name__} is neither a tensor, a plain value nor a container of them")


def rebuild(outline: Outline, tensors: Iterator[Tensor]) -> Any:
    if outline[0] == "tensor":
        return next(tensors)
    form, kind, names, content = outline
    if form == "value":
        return content
    items = [rebuild(child, tensors) for child in content]
    if form == "sequence":
        return kind(*items) if hasattr(kind, "_fields") else kind(items)
    if form == "mapping":
        pairs = dict(zip(names, items, strict=True))
        if dataclasses.is_dataclass(kind):  # the output classes of diffusers and transformers
            return kind(**pairs)  # type: ignore[operator]
        mapping = kind()
        mapping.update(pairs)
        return mapping
    record = object.__new__(kind)
    for name, item in zip(names, items, strict=True):
        object.__setattr__(record, name, item)
    return record


def outline_to_json(outline: Outline) -> list[Any]:
    if outline[0] == "tensor":
        return list(outline)
    form, kind, names, content = outline
    if not all(type(value) in _JSON_VALUES for value in ([content] if form == "value" else names)):
        raise OpaqueValueError(f"a {kind.__name__} can't be stored")
    if form == "value":
        return [form, content]
    return [form, kind.__module__, kind.__qualname__, names, [outline_to_json(child) for child in content]]


def outline_from_json(data: list[Any]) -> Outline:
    if data[0] == "tensor":
        return _TENSOR
    if data[0] == "value":
        return flatten(data[1], [])
    form, module, name, names, children = data
    kind = getattr(sys.modules[module], name)  # looked up, never imported
    if not (issubclass(kind, (tuple, list, dict)) or dataclasses.is_dataclass(kind)):
        raise OpaqueValueError(f"{name} is not a container")
    return (form, kind, tuple(names), tuple(outline_from_json(child) for child in children))
