"""Records the ATen operators that a function calls on fake tensors.

Unlike torch.export, it changes nothing outside its own thread. What depends on no input and no weight is also
computed for real, so code may branch on it, and a cache that stores it holds a real tensor.
"""

import contextlib
import functools
import operator
from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch import Tensor, fx, nn
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses.fake_tensor import FakeTensor, FakeTensorMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from sdgraph.runtime.guards.subclasses import is_plain_tensor, is_strided, is_wrapper
from sdgraph.runtime.passes.nodes import Info, aten
from sdgraph.runtime.signature import SideEffectError

from .module_paths import ModulePaths
from .views import Memory, Value, boxed

_COMPOSITE = torch._C.DispatchKey.CompositeImplicitAutograd
_TORCH_NAMESPACES = ("aten", "prim", "profiler")


def tensors_in(value: Any) -> list[Tensor]:
    if isinstance(value, (list, tuple)):
        return [tensor for item in value for tensor in tensors_in(item)]
    return [value] if isinstance(value, Tensor) else []


def _mapped(value: Any, change: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, dict):
        return {key: _mapped(item, change) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(_mapped(item, change) for item in value)
    return change(value) if isinstance(value, Tensor) else value


class Tracer(TorchDispatchMode):
    """Enter this mode below autograd, where composite operators such as `linear` are not yet decomposed."""

    def __init__(self, shape_env: Any = None, device: torch.device | None = None) -> None:
        """If a `device` is given, every fake tensor claims to be on it."""
        super().__init__()
        self._device, self.has_subclass_weights = device, False
        self.graph, self.literals = fx.Graph(), list[Tensor]()
        self.module_paths = ModulePaths()
        self._fakes = FakeTensorMode(shape_env=shape_env)
        self._values: dict[int, tuple[Tensor, Value]] = {}  # by id; holding the tensor keeps its id unique
        self._weights: dict[int, tuple[Tensor, int]] = {}
        self._by_memory: dict[Hashable, Tensor] = {}  # the real weights, which a subclass may wrap in new objects
        self._first: fx.Node | None = None  # the first operator; placeholders go before it

    def fake(self, like: Tensor, device: torch.device | None = None, layout: Any = None) -> Tensor:
        """`layout` can give the fake tensor a symbolic shape and symbolic strides."""
        blank = torch.empty_strided(*layout or (like.size(), like.stride()), dtype=like.dtype, device="meta")
        fake = FakeTensor(self._fakes, blank, device or self._device or like.device)
        if isinstance(like, nn.Parameter):
            fake._is_param = True
        vars(fake).update({name: value for name, value in vars(like).items() if name not in vars(fake)})
        return fake

    def add_weight(self, tensor: Tensor, index: int) -> None:
        self._weights[id(tensor)] = (tensor, index)
        if not isinstance(tensor, FakeTensor) and not is_plain_tensor(tensor):
            self.has_subclass_weights = True
            self._by_memory[_memory_of(tensor)] = tensor

    def add_input(self, tensor: Tensor, index: int, is_weight: bool = False) -> fx.Node:
        """An input is a fake tensor, unless it belongs to an offloaded weight of a tensor subclass."""
        node = self._placeholder(tensor, input=index, **({"offloaded": True} if is_weight else {}))
        if not isinstance(tensor, FakeTensor):
            self.has_subclass_weights, self._by_memory[_memory_of(tensor)] = True, tensor
        self._values.setdefault(id(tensor), (tensor, Value(node, Memory("an input"))))
        return node

    def value(self, tensor: Tensor) -> Value:
        if id(tensor) not in self._values:
            self._values[id(tensor)] = (tensor, self._outside_value(tensor))
        return self._values[id(tensor)][1]

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace in ("prim", "profiler"):
            return func(*args, **kwargs or {})
        if self.has_subclass_weights and any(map(is_wrapper, tensors_in([args, list((kwargs or {}).values())]))):
            return self._pass_to_wrapper(func, args, kwargs or {})
        if func is aten.lift_fresh.default and id(args[0]) not in self._values:  # from torch.tensor()
            self._values[id(args[0])] = (args[0], self._literal(args[0].clone(), None))
            return args[0]
        return (self._write if func._schema.is_mutable else self._record)(func, args, kwargs or {})

    def _pass_to_wrapper(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The wrapper's own code runs, and this mode sees what that does with the inner tensors."""
        if func._schema.is_mutable and is_wrapper(args[0]):
            raise SideEffectError(f"writes to a {type(args[0]).__name__} in place")
        with self:  # as in an eager call, the wrapper gets a composite operator's parts
            return func.decompose(*args, **kwargs)  # NotImplemented, if there are none, makes torch call the wrapper

    def _record(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        given = tensors_in([args, list(kwargs.values())])
        is_known = all(self.value(tensor).memory.is_known for tensor in given)
        is_known &= torch.Tag.nondeterministic_seeded not in func.tags
        if is_known and self._fakes.shape_env:
            is_known = not any(isinstance(x, (torch.SymInt, torch.SymFloat)) for x in tree_leaves((args, kwargs)))
        if is_known:
            result, seen = func(*args, **kwargs), given
        else:
            seen = [tensor if isinstance(tensor, FakeTensor) else self.fake(tensor) for tensor in given]
            stand_ins = dict(zip(map(id, given), seen, strict=True))
            fake_args, fake_kwargs = _mapped((args, kwargs), lambda tensor: stand_ins[id(tensor)])
            result, seen = self._infer(func, fake_args, fake_kwargs), [stand_ins[id(tensor)] for tensor in given]
        if unchanged := [original for original, tensor in zip(given, seen, strict=True) if tensor is result]:
            return unchanged[0]
        if not tensors_in(result) and func.namespace not in _TORCH_NAMESPACES:
            raise SideEffectError(f"runs {func}, which returns no tensor")
        if tensors_in(result):
            operands = _mapped((tuple(args), kwargs), lambda tensor: self.value(tensor).node())
            node = self.graph.call_function(func, *boxed(operands) if self._fakes.shape_env else operands)
            self._first, node.meta["module"] = self._first or node, self.module_paths.current()
            bases = {storage_id(tensor): original for original, tensor in zip(given, seen, strict=True)}
            return self._track(result, node, bases, is_known)
        return result

    def _infer(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._fakes.shape_env:  # many of the C++ decompositions can't take symbolic sizes, and the Python ones can
            with self._fakes, enable_python_dispatcher():
                result = func.decompose(*args, **kwargs)
                return func(*args, **kwargs) if result is NotImplemented else result
        with self._fakes:
            # Decompose it as the real device would. Otherwise attention's result would have other strides than there.
            if torch._C._dispatch_has_kernel_for_dispatch_key(func.name(), _COMPOSITE):
                return func._op_dk(_COMPOSITE, *args, **kwargs)
            return func(*args, **kwargs)

    def _track(self, result: Any, node: fx.Node, bases: dict[int, Tensor], is_known: bool) -> Any:
        if isinstance(result, (list, tuple)):
            for index, item in enumerate(result):
                if isinstance(item, Tensor):
                    self._track(item, self.graph.call_function(operator.getitem, (node, index)), bases, is_known)
            return result
        node.meta |= _description_of(result)
        base = self.value(bases[storage_id(result)]) if storage_id(result) in bases else None
        value = Value(node, base.memory if base else Memory(is_known=is_known), base)
        self._values.setdefault(id(result), (result, value))
        return result

    def _write(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        pure, written = _without_write(func)
        target = kwargs[written] if written in kwargs else args[0]
        value = self.value(target)
        if value.memory.owner:
            raise SideEffectError(f"writes to {value.memory.owner} in place")
        result = self._record(pure, args, {name: item for name, item in kwargs.items() if name != written})
        if torch.Tag.inplace_view in func.tags:  # such as unsqueeze_
            self._values[id(target)] = (target, self.value(result))
            return func(*args, **kwargs)
        if result.shape != target.shape:
            raise RuntimeError(f"graph break: {func} resizes its output")
        if result is target:
            return target
        if result.dtype != target.dtype:
            result = self._record(aten.to.dtype, (result, target.dtype), {})
        value.memory.is_known &= self.value(result).memory.is_known
        if value.memory.is_known:
            target.copy_(result)
        value.write(self.value(result).node())
        return target

    def _outside_value(self, tensor: Tensor) -> Value:
        original = self._by_memory.get(_memory_of(tensor)) if self._by_memory else None
        if original is not None and original is not tensor and _memory_of(tensor):
            return self.value(original)
        if not (is_plain_tensor(tensor) or type(tensor) is FakeTensor or (original is tensor and _memory_of(tensor))):
            raise RuntimeError(f"graph break: a {type(tensor).__name__} of layout {tensor.layout} can't be traced")
        if id(tensor) in self._weights:
            index = self._weights[id(tensor)][1]
            return Value(self._placeholder(tensor, weight=index), Memory(f"weight {index}"))
        if type(tensor) is FakeTensor:  # `as_subclass` makes an alias without calling an operator
            same = (value for known, value in self._values.values() if _is_fake_alias(known, tensor))
            if value := next(same, None):
                return value
        if type(tensor) is not Tensor or tensor.requires_grad:
            raise RuntimeError("graph break: it reads a weight that sdgraph can't reach, and so couldn't follow")
        return self._literal(tensor, "a tensor that it didn't make")

    def _literal(self, tensor: Tensor, owner: str | None) -> Value:
        self.literals.append(tensor)
        node = self._placeholder(tensor, literal=len(self.literals) - 1, shared=owner is not None)
        return Value(node, Memory(owner, is_known=True))

    def _placeholder(self, like: Tensor, **role: int) -> fx.Node:
        with self.graph.inserting_before(self._first) if self._first else contextlib.nullcontext():
            node = self.graph.placeholder(f"p{len(self.graph.nodes)}")
        node.meta = {**role, **_description_of(like)}
        return node


def _description_of(tensor: Tensor) -> dict[str, Any]:
    return {"info": Info(tuple(tensor.size()), tensor.dtype)} | ({} if tensor.is_cpu else {"on_accelerator": True})


def _memory_of(tensor: Tensor) -> Hashable:
    """Equal for two tensors that show the same values. None for a tensor without memory of its own."""
    if isinstance(tensor, FakeTensor) or is_wrapper(tensor) or not is_strided(tensor):
        return None
    with torch._C.DisableTorchFunction():
        return storage_id(tensor), tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.dtype


def _is_fake_alias(left: Tensor, right: Tensor) -> bool:
    if type(left) is not FakeTensor or storage_id(left) != storage_id(right):
        return False
    forms = [(tensor.storage_offset(), tensor.size(), tensor.stride(), tensor.dtype) for tensor in (left, right)]
    return forms[0] == forms[1]


def storage_id(tensor: Tensor) -> int:
    return tensor.untyped_storage()._cdata


@functools.cache
def _without_write(func: Any) -> tuple[Any, str | None]:
    """Return an in-place operator's functional form, and the name of its output argument if that is a keyword."""
    schema, name = func._schema, func.overloadpacket.__name__
    written = [argument for argument in schema.arguments if argument.alias_info and argument.alias_info.is_write]
    name = name.replace("__i", "__", 1) if name.startswith("__i") else name.removesuffix("_")
    packet = getattr(getattr(torch.ops, func.namespace), name, None)
    if packet and len(written) == 1 and str(written[0].type) == "Tensor" and name not in ("resize", "set", "resize_as"):
        keyword = written[0].name if written[0].kwarg_only else None
        wanted = [str(argument.type) for argument in schema.arguments if argument.name != keyword]
        for overload in (getattr(packet, variant) for variant in packet.overloads()):
            if not overload._schema.is_mutable and [str(part.type) for part in overload._schema.arguments] == wanted:
                return overload, keyword
    raise RuntimeError(f"graph break: {func} writes in place, and has no form that doesn't")
