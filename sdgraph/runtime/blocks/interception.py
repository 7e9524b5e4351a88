"""Replaces each block's `forward` for the time of a call, so that the block's own dispatcher answers it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import types
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _pop_mode_temporarily

from sdgraph.runtime.guards import hooks
from sdgraph.runtime.module import WrapOptions, WrappedModule, nesting
from sdgraph.runtime.siblings import row_wise_key

from .finding import BlockFinder, Path
from .report import Answer, StageRun, running

_FEWEST_PADDED_ROWS, _BUCKETS_PER_DOUBLING = 16, 4


class Block:
    """Stands in for one block's `forward`. On another thread, or outside its owner's call, it only passes calls on."""

    def __init__(self, module: nn.Module, dispatcher: Any, owner: _Interception) -> None:
        self.module, self.dispatcher, self._owner = module, dispatcher, owner
        self._forward = dispatcher.module.target
        self.is_inside_hooks = False  # the module had a `forward` attribute when this was installed
        functools.update_wrapper(self, self._forward, updated=())

    @property
    def sdgraph_target(self) -> Callable[..., Any]:
        return self._forward

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        run = self._owner.run
        # A torch mode that the model's code has entered may change what the block computes.
        if run is None or self._owner.context != _context():
            return self._forward(*args, **kwargs)
        if before_block := self.dispatcher.module.options.before_block:
            before_block()
        # The counter of eager work is a dispatch mode, which must not see a trace or a replay.
        with _pop_mode_temporarily() if run.counter else contextlib.nullcontext():
            may_pad = run.registry.row_wise and len(args) == 1 and not kwargs
            if may_pad and (padded := self._padded(args[0])) is not None:
                result = self.dispatcher.answer((padded,), kwargs)[: len(args[0])]
            else:
                result = self.dispatcher.answer(args, kwargs)
        run.answers.append((self.module, self.dispatcher.latest))
        self.dispatcher.latest = Answer(None)  # the old answer refers to a program, and so to its weights
        return result

    def _padded(self, rows: Any) -> Tensor | None:
        """In a mixture of experts, each expert gets another number of tokens on every call.

        Pad them to one of a few sizes, if the trace shows that tokens don't affect each other. Otherwise return None.
        """
        if type(rows) is not Tensor or rows.dim() != 2 or rows.requires_grad:
            return None
        module = self.dispatcher.module
        module.changes.poll()
        if (trace := module.options.registry.row_wise.get((row_wise_key(module.changes), rows.dtype))) is None:
            return None
        if trace.trace.scalars.broken_guard(module.changes.state.scalars) is not None:
            return None
        step = max(_FEWEST_PADDED_ROWS, (1 << len(rows).bit_length()) // (2 * _BUCKETS_PER_DOUBLING))
        padded = nn.functional.pad(rows, (0, 0, 0, -len(rows) % step))
        return padded if trace.accepts([rows]) and trace.accepts([padded]) else None


class _Interception:
    """Tells one module's blocks whether a call of that module is running."""

    run: StageRun | None = None
    context: object = None  # what `_context` returned when that call began


class Blocks:
    """The blocks of one wrapped module, which may be a stage or a block itself."""

    def __init__(self, module: WrappedModule, make_dispatcher: Callable[[Any, str, WrapOptions], Any]) -> None:
        self._module, self._make_dispatcher = module, make_dispatcher
        self.finder, self._interception = BlockFinder(module), _Interception()
        self._blocks: dict[int, Block] = {}  # by the id of their module

    @contextlib.contextmanager
    def intercepting(self, run: StageRun) -> Iterator[None]:
        """Inside this, each block's `forward` is its `Block`. The module's objects are unchanged afterwards."""
        blocks, outer = list(map(self._block_at, self.finder.paths())), running.run
        self._blocks = {id(block.module): block for block in blocks}  # this drops the blocks that the model has lost
        compiled = [(own, own["_compiled_call_impl"]) for own in map(_vars, blocks) if own.get("_compiled_call_impl")]
        try:
            running.run = run
            for own, _ in compiled:  # sdgraph's program takes the place of the block's own torch.compile
                own["_compiled_call_impl"] = None
            for block in blocks:
                _install(block)
            with run.counter or contextlib.nullcontext():
                self._interception.run, self._interception.context = run, _context()
                yield
        finally:
            self._interception.run, running.run = None, outer
            for block in blocks:
                _uninstall(block)
            for own, call in compiled:
                own["_compiled_call_impl"] = call

    def drop_programs(self) -> None:
        while self._blocks:
            self._blocks.popitem()[1].dispatcher.drop_programs()
        self.finder.forget()

    def _block_at(self, path: Path) -> Block:
        module, block = path[-1], self._blocks.get(id(path[-1]))
        if block is None or block.sdgraph_target.__func__ is not type(module).forward:  # type: ignore[attr-defined]
            outer, layers = self._module.options, list(map(vars, module.modules()))
            device = self._module.device
            device_type, may_be_offloaded = (
                device.weight_device.type,
                outer.blocks_of is not None and not device.is_host,
            )
            options = dataclasses.replace(  # the first five describe the stage's arguments, which a block doesn't get
                outer,
                invariant_args=0,
                invariant_keywords=(),
                check_inputs=None,
                blocks_of=None,
                callables=(),
                weights_move=lambda: (
                    outer.weights_move()
                    or any(map(hooks.moves_weights, path))
                    or hooks.casts_weights(layers)
                    or (may_be_offloaded and _has_weights_off(device_type, layers))
                ),
                registry=self.finder.registry,
                path=".".join(filter(None, (outer.path, *map(_name_in, path, path[1:])))),
            )
            dispatcher = self._make_dispatcher(
                types.MethodType(type(module).forward, module), self._module.name, options
            )
            block = Block(module, dispatcher, self._interception)
        return block


def _name_in(parent: nn.Module, child: nn.Module) -> str:
    return next((name for name, module in parent._modules.items() if module is child), "")


def _has_weights_off(device_type: str, layers: list[dict[str, Any]]) -> bool:
    """ComfyUI leaves the weights that don't fit on the CPU, and each layer copies its own when it runs."""
    weights = (weight for layer in layers for weight in layer["_parameters"].values())
    return any(weight is not None and weight.device.type != device_type for weight in weights)


def _context() -> object:
    """The thread, its depth in wrapped modules, and its numbers of torch modes."""
    modes = torch._C._len_torch_function_stack(), torch._C._len_torch_dispatch_stack()
    return threading.get_ident(), nesting.depth, modes


def _vars(block: Block) -> dict[str, Any]:
    return vars(block.module)


def _install(block: Block) -> None:
    block.is_inside_hooks = "forward" in _vars(block)
    if not block.is_inside_hooks:
        _vars(block)["forward"] = block
        return
    for slot in hooks.forward_slots(block.module):
        if hooks.is_own_forward(slot.get(), block.module):
            slot.set(block)


def _uninstall(block: Block) -> None:
    """The slots are searched again, since a hook that removes itself during the call moves what it holds."""
    if not block.is_inside_hooks and _vars(block).get("forward") is block:
        del _vars(block)["forward"]
        return
    for slot in hooks.forward_slots(block.module):
        if slot.get() is block:
            slot.set(block.sdgraph_target)
