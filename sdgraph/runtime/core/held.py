"""Which of a stage's inputs stay the same over many calls, and whether they still have."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from sdgraph.runtime.graph import structure
from sdgraph.runtime.graph.structure import Tensors


class Held(NamedTuple):
    positions: Sequence[int] = ()
    is_compared: bool = False  # a user's tensors can be written to in ways that leave no other trace

    @classmethod
    def named(cls, arguments: structure.Outline, names: Collection[str]) -> Held:
        """The tensors in these keyword arguments."""
        paths = [path for path, leaf in structure.leaves(arguments) if leaf[0] == "tensor"]
        return cls([place for place, path in enumerate(paths) if re.split(r"[.\[]", path)[0] in names], True)

    def split(self, inputs: Tensors) -> tuple[list[Tensor], list[Tensor]]:
        others = [tensor for place, tensor in enumerate(inputs) if place not in self.positions]
        return [inputs[place] for place in self.positions], others

    def kept(self, tensors: Tensors) -> Tensors:
        return [tensor.clone() for tensor in tensors] if self.is_compared else tensors

    def are_unchanged(self, tensors: Tensors, kept: Tensors) -> bool:
        pairs = zip(tensors, kept, strict=True)
        return all(torch.equal(new, old) if self.is_compared else new is old for new, old in pairs)
