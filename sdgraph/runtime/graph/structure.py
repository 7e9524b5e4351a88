"""Splits nested arguments and results into their tensors and a hashable outline of the rest."""

from __future__ import annotations

import dataclasses
import enum
import sys
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from .numbers import Number

Outline = tuple[Any, ...]
Tensors = Sequence[Tensor]

_TENSOR: Outline = ("tensor",)
_NUMBER: Outline = ("number",)
_NO_NUMBERS: Iterator[Any] = iter(())
_STRENGTHS = ("scale", "conditioning_scale")  # people write these as 0 and 1, too
_JSON_VALUES = (type(None), bool, int, float, str)
_VALUES = (*_JSON_VALUES, bytes, complex, enum.Enum, torch.dtype, torch.device, torch.memory_format, range)


class OpaqueValueError(TypeError):
    """A value that may hold anything, so that no graph can be keyed on it."""


@dataclasses.dataclass
class Loose:
    """What a call's outline leaves out besides its tensors."""

    numbers: list[Any] = dataclasses.field(default_factory=list)
    containers: list[Any] = dataclasses.field(default_factory=list)  # those that can be written to


def flatten(value: Any, tensors: list[Tensor], loose: Loose | None = None, name: Any = None) -> Outline:
    """Append the value's tensors to `tensors` and return its outline. With `loose`, floats leave the outline too."""
    if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
        tensors.append(value)
        return _TENSOR
    if loose and (isinstance(value, float) or (name in _STRENGTHS and _is_whole(value))):
        loose.numbers.append(value)
        return _NUMBER
    value = value.pinned() if type(value) is Number else value
    kind = type(value)
    if isinstance(value, _VALUES):
        # The repr keeps 0.0 and -0.0 apart; the type does that for 1, 1.0 and True.
        return ("value", kind, repr(value), value)
    if isinstance(value, (tuple, list)):
        form, names, pairs = "sequence", (), [(name, item) for item in value]
    elif isinstance(value, dict) and all(isinstance(key, (*_VALUES, tuple)) for key in value):
        form, names, pairs = "mapping", tuple(value), list(value.items())
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        form, names, pairs = "record", tuple(fields := dict(contents(value))), list(fields.items())
    else:
        where = f"{name} is a {kind.__name__}, which" if isinstance(name, str) else f"a {kind.__name__}"
        raise OpaqueValueError(f"{where} is neither a tensor, a plain value nor a container of them")
    if loose and not isinstance(value, tuple):
        loose.containers.append(value)
    return (form, kind, names, tuple([flatten(item, tensors, loose, key) for key, item in pairs]))


def _is_whole(value: Any) -> bool:
    return isinstance(value, int) and not isinstance(value, (bool, enum.Enum))


def contents(container: Any) -> list[tuple[Any, Any]]:
    """The keys and items of a list, a dict or a dataclass."""
    if isinstance(container, (list, dict)):
        return list(enumerate(container) if isinstance(container, list) else container.items())
    fields = {field.name: getattr(container, field.name) for field in dataclasses.fields(container)}
    return list((fields | getattr(container, "__dict__", {})).items())


def rebuild(outline: Outline, tensors: Iterator[Tensor], numbers: Iterator[Any] = _NO_NUMBERS) -> Any:
    if outline[0] in ("tensor", "number"):
        return next(tensors if outline[0] == "tensor" else numbers)
    form, kind, names, content = outline
    if form == "value":
        return content
    items = [rebuild(child, tensors, numbers) for child in content]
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


def leaves(outline: Outline, path: str = "") -> Iterator[tuple[str, Outline]]:
    """Each tensor, number and plain value of a call's `(args, kwargs)`, under a name such as `options.scale`."""
    if outline[0] in ("tensor", "number", "value"):
        yield path.removeprefix("[1].").replace("[0]", "arguments", path.startswith("[0]")), outline
        return
    for place, child in enumerate(outline[3]):
        yield from leaves(child, f"{path}.{outline[2][place]}" if outline[2] else f"{path}[{place}]")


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
