"""Capture by block: a module's own Python runs, and only its repeated blocks are replayed.

For the time of one call, each block's `forward` is replaced by a `Block`, which has a dispatcher of its own. Whatever
lies between the blocks stays Python: step caches, offloading hooks, a branch on a tensor's value. A block that can't
be captured is treated in the same way, with its submodules as blocks.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
import types
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _pop_mode_temporarily

from sdgraph.reporting.report import BlockRecord, StageRecord

from .cache import Capture, Split
from .guards import hooks
from .module import WrapOptions, WrappedModule, nesting
from .siblings import BlockRegistry, row_wise_key
from .signature import Call
from .trace.work import WorkCounter

Path = tuple[nn.Module, ...]  # from a root module down to a block

_CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # they have no `forward`
_DEEP_BLOCKS, _DEEP_PARAMETERS = 16, 1e9  # a transformer with both starts much sooner by block
_MOST_CONVOLUTION_SHARE = 0.05  # of the blocks' parameters; with more, the model is no transformer
_FEWEST_PADDED_ROWS, _BUCKETS_PER_DOUBLING = 16, 4


class Answer(NamedTuple):
    """How a dispatcher answered its latest call."""

    backend: str | None  # None if it ran by block
    capture: Capture | None = None
    was_built: bool = False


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
        with _pop_mode_temporarily() if run.counter else contextlib.nullcontext():
            if (
                run.registry.row_wise
                and len(args) == 1
                and not kwargs
                and (padded := self._padded(args[0])) is not None
            ):
                result = self.dispatcher.answer((padded,), kwargs)[: len(args[0])]
            else:
                result = self.dispatcher.answer(args, kwargs)
        run.answers.append((self, self.dispatcher.latest))
        self.dispatcher.latest = Answer(None)
        return result

    def _padded(self, rows: Any) -> Tensor | None:
        """An expert gets another number of tokens on every call. Round that up, so that a few programs serve it."""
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


class StageRun:
    """One call of a stage that runs by block."""

    def __init__(self, registry: BlockRegistry, counts_work: bool) -> None:
        self.registry, self.counter = registry, WorkCounter() if counts_work else None
        self.answers: list[tuple[Block, Answer]] = []

    def report_to(self, record: StageRecord) -> bool:
        """Add this call to the stage's entry in the report. Return whether `captured_share` may still change."""
        for block, answer in self.answers:
            if answer.backend:
                key = (type(block.module).__name__, answer.backend)
                row = record.blocks.get(key) or record.blocks.setdefault(key, BlockRecord(*key))
                row.note(id(block), replayed=answer.capture is not None and not answer.was_built)
        captures = [answer.capture for _, answer in self.answers if answer.capture]
        built = [answer.capture for _, answer in self.answers if answer.capture and answer.was_built]
        is_capture = any(capture.specialization.graph_origin != "resized" for capture in built)
        record.captures += is_capture
        record.replays += bool(captures) and not is_capture
        record.eager_calls += not captures
        if built:
            _describe(record, built)
        if self.counter:
            replayed = sum(capture.multiplications for capture in captures)
            record.captured_share = round(replayed / max(replayed + self.counter.multiplications, 1), 4)
        return bool(built) or not captures


class _Interception:
    """Tells one module's blocks whether a call of that module is running."""

    run: StageRun | None = None
    context: object = None


class _Running(threading.local):
    run: StageRun | None = None  # that of the innermost stage which this thread is running by block


running = _Running()


class Blocks:
    """The blocks of one wrapped module, which may be a stage or a block itself."""

    def __init__(self, module: WrappedModule, make_dispatcher: Callable[[Any, str, WrapOptions], Any]) -> None:
        self._module, self._make_dispatcher = module, make_dispatcher
        self.registry = module.options.registry or BlockRegistry()
        self._is_block, self._interception = module.options.registry is not None, _Interception()
        self._paths: list[Path] | None = None
        self._takes_any_submodule = self._is_block
        self._blocks: dict[int, Block] = {}  # by the id of their module
        self._parents: list[tuple[nn.Module, list[Any]]] = []  # each block's ancestors, with the children they had

    def exist(self) -> bool:
        return bool(self._find())

    def planned_split(self, call: Call, earlier: Sequence[Any]) -> Split | None:
        """Say why a call should run by block without an attempt at one graph. `earlier` has other calls' layouts."""
        if (hooked := self._hooked_submodule()) is not None:
            self._takes_any_submodule = self._takes_any_submodule or not self.exist()
            self._paths, find = None, functools.partial(hooks.uncapturable_hook, hooked, self._is_block)
            return (
                Split(f"{type(hooked).__name__} is hooked by {find()}", lambda: bool(find())) if self.exist() else None
            )
        if self._is_block:
            return None
        if (streams := self._module.options.streams_blocks)() and self.exist():
            return Split("its blocks are streamed to the device", streams)
        weights = [weight for path in self._find() for weight in path[-1].parameters()]
        size = sum(weight.numel() for weight in weights)
        if not weights or sum(w.numel() for w in weights if w.dim() > 3) > _MOST_CONVOLUTION_SHARE * size:
            return None
        if size >= _DEEP_PARAMETERS and len(self._find()) >= _DEEP_BLOCKS:
            return Split("it is so deep that its blocks start much sooner", lambda: True)
        if self._module.options.check_inputs is None and any(_has_other_prompt_length(call, old) for old in earlier):
            self.registry.sizes_vary = True
            return Split("its prompts differ in length", lambda: True)
        return None

    @contextlib.contextmanager
    def intercepting(self, run: StageRun) -> Iterator[None]:
        """Inside this, each block's `forward` is its `Block`. The module's objects are unchanged afterwards."""
        blocks, outer = list(map(self._block_at, self._find())), running.run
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
        self._paths, self._parents = None, []

    def _block_at(self, path: Path) -> Block:
        module, block = path[-1], self._blocks.get(id(path[-1]))
        if block is None or block.sdgraph_target.__func__ is not type(module).forward:  # type: ignore[attr-defined]
            outer = self._module.options
            options = dataclasses.replace(
                outer,
                invariant_args=0,
                invariant_keywords=(),
                check_inputs=None,
                weights_move=lambda: outer.weights_move() or any(map(hooks.moves_weights, path)),
                registry=self.registry,
            )
            dispatcher = self._make_dispatcher(
                types.MethodType(type(module).forward, module), self._module.name, options
            )
            block = self._blocks[id(module)] = Block(module, dispatcher, self._interception)
        return block

    def _find(self) -> list[Path]:
        if self._paths is None or any(list(parent._modules.values()) != old for parent, old in self._parents):
            roots = self._roots()
            classes = set() if self._takes_any_submodule else _block_classes(roots)
            found = (path for root in roots for path in _topmost((root,), classes, self._takes_any_submodule))
            self._paths = list({id(path[-1]): path for path in found}.values())
            parents = {id(parent): parent for path in self._paths for parent in path[:-1]}
            self._parents = [(parent, list(parent._modules.values())) for parent in (*roots, *parents.values())]
            kept = {id(path[-1]) for path in self._paths}
            self._blocks = {key: block for key, block in self._blocks.items() if key in kept}
            if not self._is_block:
                self.registry.block_count = max(len(self._paths), 1)
                self.registry.weight_bytes = sum(w.nbytes for path in self._paths for w in path[-1].parameters())
        return self._paths

    def _roots(self) -> list[nn.Module]:
        if self._module.owner is not None:
            return [self._module.owner]
        self._module.changes.poll()
        modules = self._module.changes.snapshot.modules
        inner = {id(child) for module in modules for child in module.children()}
        return [module for module in modules if id(module) not in inner]

    def _hooked_submodule(self) -> nn.Module | None:
        # If only a module's `forward` is wrapped, that module's own hooks run outside it.
        outside = self._module.owner if self._module.owner is not self._module.target else None
        inside = (module for root in self._roots() for module in root.modules() if module is not outside)
        return next((module for module in inside if hooks.uncapturable_hook(module, self._is_block)), None)


def find_blocks(root: nn.Module) -> list[nn.Module]:
    """The submodules that are captured one by one when `root` runs by block, in the order of their registration."""
    return list(dict.fromkeys(path[-1] for path in _topmost((root,), _block_classes([root]), False)))


def _context() -> object:
    return (
        threading.get_ident(),
        nesting.depth,
        torch._C._len_torch_function_stack(),
        torch._C._len_torch_dispatch_stack(),
    )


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
    for child in path[-1].children():
        if isinstance(child, _CONTAINERS) or not (takes_any or type(child).__name__ in classes):
            yield from _topmost((*path, child), classes, takes_any)
        elif _has_matrix(child):
            yield (*path, child)


def _has_matrix(module: nn.Module) -> bool:
    return any(weight.dim() > 1 for weight in module.parameters())


def _has_other_prompt_length(call: Call, old: Sequence[Any]) -> bool:
    """Whether a call differs from an earlier one in its tensors' sizes, though its picture has the same size."""
    if len(old) != len(call.layouts) or not old:
        return False
    shapes = [(new[0], before[0]) for new, before in zip(call.layouts, old, strict=True)]
    has_same_picture = shapes[0][0] == shapes[0][1] or not call.inputs[0].is_floating_point()  # token ids have none
    return has_same_picture and any(new != before for new, before in shapes)


def _describe(record: StageRecord, built: list[Capture]) -> None:
    """Give a stage's entry in the report the least favourable facts of its blocks' programs."""
    record.backend, record.eager_because = Counter(one.backend for one in built).most_common(1)[0][0], None
    record.capture_seconds += sum(capture.build_seconds for capture in built)
    record.graph = _first_of(
        ("traced", "cache", "resized", "not traced"), [c.specialization.graph_origin for c in built]
    )
    record.check = _first_of(("unchecked", "passed", "cached"), [capture.check for capture in built])
    record.arithmetic = next((c.arithmetic for c in built if c.specialization.arithmetic), built[0].arithmetic)
    if any(capture.program.facts.get("recorded") is False for capture in built):
        record.facts["recorded"] = False
    record.error_against_eager = max((capture.error for capture in built if capture.error is not None), default=None)


def _first_of(order: Sequence[str], values: Sequence[str]) -> str:
    return min(values, key=order.index)
