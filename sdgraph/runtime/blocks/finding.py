"""Finds a module's blocks, and says when a module should run by block without first failing as one graph."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any

from torch import nn

from sdgraph.runtime.cache import Split
from sdgraph.runtime.guards import hooks
from sdgraph.runtime.module import WrappedModule
from sdgraph.runtime.siblings import BlockRegistry
from sdgraph.runtime.signature import Call

Path = tuple[nn.Module, ...]  # from a root module down to a block

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # they have no `forward`
_DEEP_BLOCKS, _DEEP_PARAMETERS = 16, 1e9  # a transformer with both starts much sooner by block
_MOST_CONVOLUTION_SHARE = 0.05  # of the blocks' parameters; with more, the model is no transformer


class BlockFinder:
    """A stage's blocks are its repeated layers. A block's own blocks are all of its submodules that have a matrix."""

    def __init__(self, module: WrappedModule) -> None:
        self._module, self.registry = module, module.options.registry or BlockRegistry()
        self._is_block = self._takes_any_submodule = module.options.registry is not None
        self._paths: list[Path] | None = None
        self._parents: list[tuple[nn.Module, list[Any]]] = []  # each block's ancestors, with the children they had

    def exist(self) -> bool:
        return bool(self.paths())

    def planned_split(self, call: Call, earlier: Sequence[Any]) -> Split | None:
        """Say why a call should run by block without an attempt at one graph. `earlier` has other calls' layouts."""
        if (hooked := self._hooked_submodule()) is not None:
            self._takes_any_submodule = self._takes_any_submodule or not self.exist()
            self._paths, find = None, functools.partial(hooks.uncapturable_hook, hooked, self._is_block)
            reason = f"{type(hooked).__name__} is hooked by {find()}"
            return Split(reason, lambda: bool(find())) if self.exist() else None
        if self._is_block:
            return None
        if (streams := self._module.options.streams_blocks)() and self.exist():
            return Split("its blocks are streamed to the device", streams)
        weights = [weight for path in self.paths() for weight in path[-1].parameters()]
        size = sum(weight.numel() for weight in weights)
        if not weights or sum(w.numel() for w in weights if w.dim() > 3) > _MOST_CONVOLUTION_SHARE * size:
            return None
        if size >= _DEEP_PARAMETERS and len(self.paths()) >= _DEEP_BLOCKS:
            return Split("it is so deep that its blocks start much sooner", lambda: True)
        if self._module.options.check_inputs is None and any(_has_other_prompt_length(call, old) for old in earlier):
            self.registry.sizes_vary = True
            return Split("its prompts differ in length", lambda: True)
        return None

    def paths(self) -> list[Path]:
        """The search is repeated only if a submodule has been added, removed or replaced."""
        if self._paths is None or any(list(parent._modules.values()) != old for parent, old in self._parents):
            roots = self._roots()
            if self._module.options.blocks_of is not None:
                found = _layers((self._module.options.blocks_of,))
            else:
                classes = set() if self._takes_any_submodule else _block_classes(roots)
                found = (path for root in roots for path in _topmost((root,), classes, self._takes_any_submodule))
            self._paths = list({id(path[-1]): path for path in found}.values())
            parents = {id(parent): parent for path in self._paths for parent in path[:-1]}
            self._parents = [(parent, list(parent._modules.values())) for parent in (*roots, *parents.values())]
            if not self._is_block:
                self.registry.block_count = max(len(self._paths), 1)
                self.registry.weight_bytes = sum(w.nbytes for path in self._paths for w in path[-1].parameters())
        return self._paths

    def _roots(self) -> list[nn.Module]:
        for root in (self._module.options.blocks_of, self._module.owner):
            if root is not None:
                return [root]
        self._module.changes.poll()
        modules = self._module.changes.snapshot.modules
        inner = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in inner]

    def _hooked_submodule(self) -> nn.Module | None:
        # If only a module's `forward` is wrapped, that module's own hooks run outside it.
        outside = self._module.owner if self._module.owner is not self._module.target else None
        inside = (module for root in self._roots() for module in root.modules() if module is not outside)
        return next((module for module in inside if hooks.uncapturable_hook(module, self._is_block)), None)

    def forget(self) -> None:
        self._paths, self._parents = None, []


def find_blocks(root: nn.Module) -> list[nn.Module]:
    """The submodules that are captured one by one when `root` runs by block, in the order of their registration."""
    return list(dict.fromkeys(path[-1] for path in _topmost((root,), _block_classes([root]), False)))


def _block_classes(roots: Sequence[nn.Module]) -> set[str]:
    """The classes that a model declares as its blocks, and those of which a list has two with equal weight shapes."""
    classes: set[str] = set()
    for module in (module for root in roots for module in root.modules()):
        for declaration in ("_repeated_blocks", "_no_split_modules"):
            classes.update(getattr(module, declaration, None) or ())
        if isinstance(module, (*_CONTAINERS, nn.Sequential)):
            layered = [child for child in module.children() if child._modules and _has_matrix(child)]
            forms = Counter((type(one).__name__, tuple(p.shape for p in one.parameters())) for one in layered)
            classes.update(name for (name, _), count in forms.items() if count > 1)
    return classes


def _topmost(path: Path, classes: set[str], takes_any: bool) -> Iterator[Path]:
    for child in _children(path[-1]):
        if isinstance(child, _CONTAINERS) or not (takes_any or type(child).__name__ in classes):
            yield from _topmost((*path, child), classes, takes_any)
        elif _has_matrix(child):
            yield (*path, child)


def _layers(path: Path) -> Iterator[Path]:
    """For `blocks_of`: each item of a list of layers, and each part of the model that has no such list in it.

    A Sequential counts as a list, since a model may loop over it and never call it.
    """
    is_list = isinstance(path[-1], (*_CONTAINERS, nn.Sequential))
    for child in _children(path[-1]):
        is_container = isinstance(child, nn.Sequential) or type(child).forward is nn.Module.forward
        if is_container or (not is_list and any(isinstance(inner, nn.ModuleList) for inner in child.modules())):
            yield from _layers((*path, child))
        elif _has_matrix(child) and not isinstance(child, nn.Embedding):
            yield (*path, child)


def _children(module: nn.Module) -> list[Any]:
    """A child that was wrapped is replaced by the module inside it."""
    return [child.sdgraph_target if hasattr(type(child), "sdgraph_target") else child for child in module.children()]


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.dim() > 1 for weight in module.parameters())


def _has_other_prompt_length(call: Call, old: Sequence[Any]) -> bool:
    """Whether a call differs from an earlier one in its tensors' sizes, though its picture has the same size.

    `old` has the earlier call's layouts. The first tensor of a denoiser's call is its picture; a text encoder has none.
    """
    if len(old) != len(call.layouts) or not old:
        return False
    shapes = [(new[0], before[0]) for new, before in zip(call.layouts, old, strict=True)]
    has_same_picture = shapes[0][0] == shapes[0][1] or not call.inputs[0].is_floating_point()
    return has_same_picture and any(new != before for new, before in shapes)
