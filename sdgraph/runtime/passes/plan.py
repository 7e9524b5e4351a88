"""What a pass may know besides the graph: which values are constant, and how much memory is left for them."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from .nodes import aten, info

_ALWAYS_KEPT_BYTES = 1 << 16


@dataclass(frozen=True)
class Arithmetic:
    """A way to compute matrix products, and how far it may take a result from float32's (as a relative L2 error)."""

    name: str
    tolerance: float


class ConstantKey(NamedTuple):
    """Identifies a value that depends only on weights and literals."""

    recipe: str  # a hash of how the value is computed from the leaves; it is the same for any other leaves
    leaves: tuple[fx.Node, ...]  # the placeholders that it depends on


@dataclass
class Plan:
    room: int  # bytes that are left for new constants
    stored_bytes: int = 0  # bytes of the constants that the weight store already has for this module
    saves_memory: bool = False  # there is a memory limit, so even an unpacked weight should not stay in memory
    must_be_exact: bool = False  # products may not have fewer bits than their tensors
    is_stored: Callable[[ConstantKey], bool] = lambda key: False  # whether the weight store has a constant
    is_unwatched: Callable[[fx.Node], bool] = lambda placeholder: False  # whether a weight can change unnoticed
    literals: Sequence[Tensor] = ()  # the trace's

    def __post_init__(self) -> None:
        self.arithmetic: Arithmetic | None = None  # set by a pass that makes products coarser than their tensors
        self.facts: dict[str, object] = {}  # for the report
        self._keys: dict[fx.Node, ConstantKey | None] = {}
        self._granted: set[ConstantKey] = set()

    def key(self, node: fx.Node) -> ConstantKey | None:
        """Return None for a value that depends on an input."""
        if node not in self._keys:
            self._keys[node] = self._compute_key(node)
        return self._keys[node]

    def is_never_kept(self, node: fx.Node) -> bool:
        """Whether a constant is computed on every call, however much memory there is.

        That is so if it depends on a weight that can change unnoticed, or on one that was quantised to save memory.
        """
        leaves = key.leaves if (key := self.key(node)) else ()
        return any(self.is_unwatched(leaf) or is_quantized_weight(leaf) for leaf in leaves)

    def is_constant(self, *nodes: Any) -> bool:
        return all(node is None or self.key(node) is not None for node in nodes)

    def has_room_for(self, nbytes: int) -> bool:
        return nbytes <= max(self.room + self.stored_bytes, _ALWAYS_KEPT_BYTES)

    def keep(self, node: fx.Node) -> bool:
        """Reserve memory to compute a constant once rather than on every call. Return False if that isn't possible."""
        key, nbytes = self.key(node), info(node).nbytes
        if key is None or self.is_never_kept(node):
            return False
        if nbytes <= _ALWAYS_KEPT_BYTES or key in self._granted or self.is_stored(key):
            return True
        if nbytes > self.room:
            return False
        self.room -= nbytes
        self._granted.add(key)
        return True

    def _compute_key(self, node: fx.Node) -> ConstantKey | None:
        if node.op == "placeholder":
            return None if "input" in node.meta else ConstantKey("", (node,))
        keys = {operand: key for operand in node.all_input_nodes if (key := self.key(operand))}
        if node.op == "output" or is_random(node) or len(keys) < len(node.all_input_nodes):
            return None
        leaves = tuple(dict.fromkeys(leaf for key in keys.values() for leaf in key.leaves))
        name = node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")
        operands = fx.map_arg((node.args, node.kwargs), lambda x: (keys[x].recipe, *map(leaves.index, keys[x].leaves)))
        recipe = repr((str(name), operands, node.meta.get("info")))  # the type tells a result of autocast from another
        return ConstantKey(hashlib.sha1(recipe.encode(), usedforsecurity=False).hexdigest(), leaves)

    def survey(self, graph: fx.Graph) -> None:
        """Compute every node's key in order, so that `key` never recurses deeply."""
        for node in graph.nodes:
            self.key(node)


def is_weight(node: fx.Node) -> bool:
    """Whether it is a weight's placeholder. An offloaded weight is an input of the graph."""
    return "weight" in node.meta or "offloaded" in node.meta


def is_quantized_weight(node: fx.Node) -> bool:
    is_matrix = is_weight(node) and len(info(node).shape) > 1
    return is_matrix and info(node).dtype.itemsize == 1 and info(node).dtype != torch.bool


def is_random(node: fx.Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


Pass = Callable[[fx.Graph, Plan], None]
