"""What the blocks of one stage share, so that a class of blocks is traced and checked once and not for each block.

Two blocks are siblings if their snapshots are equal: they have the same code and settings, and weights of the same
shapes. Each block still has its own cache entries and its own programs, since those hold its weights.
"""

from __future__ import annotations

import weakref
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from .policy import CaptureStats, RecaptureThrottle

if TYPE_CHECKING:
    from torch import Tensor

    from .arguments import ArgumentUse
    from .background import CaptureThread
    from .guards.changes import ChangeDetector
    from .trace.sizes import SymbolicTrace
    from .trace.tracing import Trace

_WITHOUT_COMPILER = ("fx", "cuda", "xpu")  # these backends build a program for a new size in moments


@dataclass(eq=False)
class Siblings:
    """For sibling blocks that are called with the same arguments, apart from the tensors' sizes."""

    identities: list[
        Any
    ]  # the classes and functions whose ids are in this object's key, kept alive so that no id recurs
    by_layouts: weakref.WeakValueDictionary[Hashable, SharedBuild] = field(default_factory=weakref.WeakValueDictionary)
    symbolic_traces: list[SymbolicTrace] = field(default_factory=list)
    has_trace: bool = False  # so a further trace is for other sizes, and should be symbolic
    may_trace_symbolically: bool = True
    # The environment variables that a block's real call has read, or None until such a call was observed.
    environment: dict[str, str | None] | None = None
    failure: str | None = None  # why these blocks can't be captured
    throttle: RecaptureThrottle = field(default_factory=RecaptureThrottle)


@dataclass(eq=False)
class SharedBuild:
    """For sibling blocks at one signature. The limit on a runner's programs counts all of their programs as one."""

    siblings: Siblings
    traces: list[Trace] = field(default_factory=list)  # several only if a float's value changes the graph
    origin: str = "not traced"  # of the traces, as `Specialization.graph_origin` names it
    multiplications: int | None = None
    is_cheap: bool = False  # it needs neither a trace nor a compiler, so `RecaptureThrottle` doesn't apply
    lowered: dict[Hashable, Any] = field(default_factory=dict)  # LoweredGraphs, by trace, backend and memory
    partitions: dict[Hashable, Any] = field(default_factory=dict)  # for a backend with faults; see bisection/
    passed: dict[str, dict[str, Any]] = field(default_factory=dict)  # for each backend, like `Validation.passed`
    # For each backend and fingerprint that a block has passed with: the first such block's error against eager.
    checked_once: dict[tuple[str, str], float] = field(default_factory=dict)
    is_coarse: bool = False  # the first block that passed its check had int16 products
    failed_backends: set[str] = field(default_factory=set)
    thread: CaptureThread | None = None  # the background capture of the first block, which the others wait for
    captures: weakref.WeakSet[Any] = field(default_factory=weakref.WeakSet)
    stats: CaptureStats = field(default_factory=CaptureStats)

    def note_cost(self, arguments: Sequence[Tensor], backend: str) -> None:
        traces = self.siblings.symbolic_traces if backend in _WITHOUT_COMPILER else ()
        self.is_cheap = any(trace.accepts(arguments) for trace in traces)

    @property
    def is_being_built(self) -> bool:
        return self.thread is not None and not self.thread.outcome.done()

    @property
    def has_program(self) -> bool:
        """If so, a program for another block takes little time to make."""
        return self.stats.build_seconds > 0


class BlockRegistry:
    """One for each stage. The stage's blocks, and the blocks inside those, all refer to it."""

    def __init__(self) -> None:
        self.siblings: weakref.WeakValueDictionary[Hashable, Siblings] = weakref.WeakValueDictionary()
        self.row_wise: dict[Hashable, SymbolicTrace] = {}  # by `row_wise_key` and type; see `SymbolicTrace.is_row_wise`
        self.argument_uses: dict[type, ArgumentUse] = {}  # by the blocks' class
        self.logged: set[str] = set()  # so that a failure is logged for one block, and not for each
        self.sizes_vary = False  # so even a block's first trace should be symbolic
        self.block_count = 1  # without the blocks inside blocks
        self.weight_bytes = 0  # of all those blocks
        self._prepack_room = 0  # the budget for prepacked weights, as the first block found it

    def prepack_share(self, room: int, block_bytes: int) -> int:
        """One block's part of the budget. If the first blocks took it all, the later ones would need other graphs."""
        self._prepack_room = max(self._prepack_room, room)
        return min(room, self._prepack_room * block_bytes // max(self.weight_bytes, 1))

    def shared_build(self, key: Hashable, layouts: Hashable, identities: list[Any]) -> SharedBuild:
        siblings = self.siblings.get(key) or self.siblings.setdefault(key, Siblings(identities))
        return siblings.by_layouts.get(layouts) or siblings.by_layouts.setdefault(layouts, SharedBuild(siblings))


def row_wise_key(changes: ChangeDetector) -> Hashable:
    """The key under which `BlockRegistry.row_wise` says that a block treats each token by itself.

    It has the block's float attributes, since they may select other code. It leaves out the block's position in the
    model, so that siblings have one key; the trace has a guard on that position if it matters.
    """
    state, numbers = changes.state, changes.snapshot.layer_numbers
    return state.structure, tuple(value for index, value in enumerate(state.scalars) if index not in numbers)
