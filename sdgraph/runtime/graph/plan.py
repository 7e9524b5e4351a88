"""What a pass may know besides the graph: which values are constant, and what memory is left."""

from __future__ import annotations

import hashlib
from collections.abc import Callable, Container
from typing import Any, NamedTuple

import torch
from torch import fx

from .nodes import aten, info

_ALWAYS_KEPT_BYTES = 1 << 16


class Arithmetic(NamedTuple):
    """Products that are coarser than float32, and how far they may take a result from it (relative L2)."""

    name: str
    tolerance: float


class Plan:
    def __init__(self, room: int, existing: Container[str] = (), is_frugal: bool = False, held: int = 0) -> None:
        self._room, self._existing = room, existing
        self._held = held  # the bytes of what exists
        self.is_frugal = is_frugal  # a weight that isn't kept packed should not stay in memory either
        self.arithmetic: Arithmetic | None = None  # a pass that brings one in says so
        self.facts: dict[str, object] = {}  # for the report
        self._unwatched: set[fx.Node] = set()
        self._keys: dict[fx.Node, str | None] = {}
        self._granted: set[str] = set()

    def key(self, node: fx.Node) -> str | None:
        """Name a value by how it is computed from the weights; None if it depends on an input."""
        if node not in self._keys:
            self._keys[node] = self._compute_key(node)
            if node.meta.get("unwatched") or any(map(self.reads_unwatched_weights, node.all_input_nodes)):
                self._unwatched.add(node)
        return self._keys[node]

    def reads_unwatched_weights(self, node: fx.Node) -> bool:
        """Whether a value depends on a weight that can change unnoticed. Such a value is computed on every call."""
        self.key(node)
        return node in self._unwatched

    def is_constant(self, *nodes: Any) -> bool:
        return all(node is None or self.key(node) is not None for node in nodes)

    def has_room_for(self, nbytes: int) -> bool:
        return nbytes <= max(self._room + self._held, _ALWAYS_KEPT_BYTES)

    def keep(self, node: fx.Node) -> bool:
        """Reserve memory to compute a constant once rather than on every call."""
        key, nbytes = self.key(node), info(node).nbytes
        if key is None or self.reads_unwatched_weights(node):
            return False
        if key in self._granted or key in self._existing or nbytes <= _ALWAYS_KEPT_BYTES:
            return True
        if nbytes > self._room:
            return False
        self._room -= nbytes
        self._granted.add(key)
        return True

    def _compute_key(self, node: fx.Node) -> str | None:
        if node.op == "placeholder":
            return None if "input" in node.meta else node.meta.get("key", node.name)
        if node.op == "output" or is_random(node) or not self.is_constant(*node.all_input_nodes):
            return None
        name = node.target if isinstance(node.target, torch._ops.OpOverload) else getattr(node.target, "__name__", "")
        # The result's type tells what was computed under autocast from what was not.
        recipe = (str(name), fx.map_arg((node.args, node.kwargs), self.key), node.meta.get("info"))
        return hashlib.sha1(repr(recipe).encode(), usedforsecurity=False).hexdigest()

    def survey(self, graph: fx.Graph) -> None:
        """Key every node in order, so that no later question recurses deeply."""
        for node in graph.nodes:
            self.key(node)


def is_random(node: fx.Node) -> bool:
    if node.target is aten.scaled_dot_product_attention.default:
        return bool(node.args[4] if len(node.args) > 4 else node.kwargs.get("dropout_p"))
    return torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())


Pass = Callable[[fx.Graph, Plan], None]
