"""Tensor subclasses, which is how libraries keep quantised weights.

A *wrapper*, such as torchao's `Int8Tensor`, has no memory of its own: it holds other tensors, and defines
`__torch_dispatch__`. The other kind, such as diffusers' `GGUFParameter`, is an ordinary tensor with more attributes.
Either way, a graph reads only the plain tensors behind it.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses.fake_tensor import FakeTensor

from . import libraries

_OF_EVERY_CLASS = {"__module__", "__doc__", "__firstlineno__", "__static_attributes__"}


def is_plain_tensor(tensor: Tensor) -> bool:
    kind = type(tensor)
    is_known = kind in (Tensor, nn.Parameter) or libraries.package_of(kind) in libraries.overlooked_packages
    return (is_known or _only_tags(kind)) and is_strided(tensor)


def is_strided(tensor: Tensor) -> bool:
    with torch._C.DisableTorchFunction():
        return tensor.layout == torch.strided and not (tensor.is_nested or tensor.is_quantized)


def _only_tags(kind: type) -> bool:
    """Whether a class derives from Parameter and adds nothing, so that it only marks some weights."""
    added = (name for base in kind.__mro__[: -len(nn.Parameter.__mro__)] for name in vars(base))
    return issubclass(kind, nn.Parameter) and set(added) <= _OF_EVERY_CLASS


def is_wrapper(tensor: Tensor) -> bool:
    has_dispatch = type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    return has_dispatch and not isinstance(tensor, FakeTensor) and not is_plain_tensor(tensor)


def as_plain(tensor: Tensor) -> Tensor:
    """The same memory, without the class and its `__torch_function__`."""
    is_plain = type(tensor) in (Tensor, nn.Parameter) or isinstance(tensor, FakeTensor) or is_plain_tensor(tensor)
    return tensor if is_plain else Tensor._make_subclass(Tensor, tensor)


@dataclass(frozen=True)
class Form:
    """All of a subclass's instance but its plain tensors. It is a part of the key of a call with offloaded weights."""

    kind: Any
    names: tuple[str, ...] | None  # of a wrapper's inner tensors
    description: Any
    context: Any = field(compare=False, repr=False)  # a wrapper's context, size and strides, or else the attributes

    @property
    def count(self) -> int:
        return 1 if self.names is None else len(self.names)

    def rebuild(self, tensors: Iterator[Tensor]) -> Tensor:
        if self.names is not None:
            return self.kind.__tensor_unflatten__({name: next(tensors) for name in self.names}, *self.context)
        tensor = Tensor._make_subclass(self.kind, next(tensors))
        vars(tensor).update(self.context)
        return tensor
