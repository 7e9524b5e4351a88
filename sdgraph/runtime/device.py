"""The base class of devices. Each kind of device, in `targets/`, overrides what is different there."""

import functools
import logging
import math
import os
import platform
import threading
from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from sdgraph._errors import SdgraphError
from sdgraph.host import cgroups
from sdgraph.host.logs import warn_once
from sdgraph.host.memory import host_memory, peak_resident_bytes

from . import background
from .passes.plan import Pass
from .policy import EAGER

log = logging.getLogger("sdgraph")

T = TypeVar("T")
# How a backend runs a graph: from Python, through a compiler that takes only ATen operators, or as a device graph.
GraphUse = Literal["interpreted", "compiled", "recorded"]

EXACT_TOLERANCE = 5e-4  # relative L2 error, on a device whose float32 has all of its bits

_LOCKS: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)
_TURNS: defaultdict[str, background.Turns] = defaultdict(background.Turns)


@dataclass(frozen=True)
class Placement:
    """Where a device's weights live and where its graphs run. The defaults describe a CPU or a GPU."""

    traces_on_host: bool = False  # fake tensors can't stand for this device's, so traces use fake CPU tensors
    weights_on_host: bool = False  # eager can't run here: weights stay on the CPU, and only graphs reach the device
    has_addresses: bool = True  # False for lazy tensors, where even a view is a computation of its own
    may_miss_writes: bool = False  # a program may go on reading a weight's old values
    has_prologue: bool = True  # what depends only on loop-invariant inputs is computed once, in a graph of its own


class Recording(Protocol):
    """A device graph, such as a CUDA graph."""

    outputs: Sequence[Tensor]  # each replay overwrites them, and so may the replay of another graph

    def replay(self) -> None: ...

    def close(self) -> None: ...


class Recorder(Protocol):
    def record(self, work: Callable[[], Sequence[Tensor]]) -> Recording:
        """On a failure, raise the first error and leave the device usable."""

    def wait_for_last_replay(self) -> None:
        """Order the current stream's work after the last replay, which may be running on another stream."""


@functools.cache
def _keep_to_cpu_quota() -> None:
    """torch starts a thread for each of the machine's cores, whatever a container's quota is.

    The system then suspends them all for most of each period. This acts once, so `torch.set_num_threads` can undo it.
    """
    quota, threads = min(cgroups.cpu_quotas(), default=math.inf), torch.get_num_threads()
    if quota < threads and not {"OMP_NUM_THREADS", "MKL_NUM_THREADS"} & os.environ.keys():
        torch.set_num_threads(max(1, int(quota)))
        log.info("the container's CPU quota is %g, so torch's %d threads are cut to fit it", quota, threads)


class Device:
    kind: str
    backends: tuple[str, ...] = ("fx", EAGER)  # the fallback chain of `--backend auto`, fastest first
    placement = Placement()
    is_host = False
    compiles_eager_mode = False  # eager operators go through the graph compiler too, and so have its faults
    precision = "full"  # or "mixed", which allows products of float32 tensors to have fewer bits
    softmax_flavor = "1"  # `--softmax_flavor`; only Gaudi has a choice
    default_dtype = torch.float16
    half_dtype = torch.float16  # what `--precision autocast` means
    # Environment variables with which a supervised worker is worth restarting, before the work moves to the CPU.
    restart_variables: dict[str, str] | None = None
    float32_tolerance = EXACT_TOLERANCE
    rounding_allowance = 2.0  # in half precision, a program may be this many times as far from float32 as eager is

    def __init__(self, index: int | None = None) -> None:
        self.index, self.process_id = index, os.getpid()
        self.name = self.kind if index is None else f"{self.kind}:{index}"
        self.lock = _LOCKS[self.kind]  # allows one capture or replay at a time, across all runners
        self.turns = _TURNS[self.kind]  # the work that `run_exclusively` has queued
        _keep_to_cpu_quota()

    def follow_fork(self) -> None:
        """In a forked child, compute on one thread. OpenMP's threads are gone, and torch would wait for them."""
        if self.process_id == os.getpid():
            return
        if not self.is_host:
            raise SdgraphError(f"{self.name} can't be used in a forked child; load there, or start it with 'spawn'")
        self.process_id = os.getpid()
        if torch.get_num_threads() > 1:
            warn_once("a forked child computes on one thread; start it with 'spawn' to use more")
            torch.set_num_threads(1)

    @classmethod
    def is_present(cls) -> bool:
        """Whether `--device auto` may choose this device."""
        return False

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.name)

    @property
    def weight_device(self) -> torch.device:
        return torch.device("cpu") if self.placement.weights_on_host else self.torch_device

    @property
    def description(self) -> str:
        """The hardware model and driver, for cache keys and golden files."""
        return f"{self.kind} {platform.machine()}"

    @property
    def numerics(self) -> str:
        """Settings and versions that change this device's rounding. A cached check holds only for the same ones."""
        return ""

    @property
    def has_bfloat16(self) -> bool:
        """False if bfloat16 is only emulated."""
        return False

    @property
    def largest_float32_check(self) -> float:
        """In multiplications. A larger graph in half precision is checked without a run in float32.

        On an accelerator that is a video model, whose attention has no flash kernel in float32.
        """
        return math.inf if self.is_host else 2e13

    @property
    def recorder(self) -> Recorder:
        raise NotImplementedError(f"{self.name} has no device graphs")

    def fallback_chain(self, backend: str) -> list[str]:
        """The backends to try, in order, for this value of `--backend`."""
        if backend in self.backends:
            return list(self.backends[self.backends.index(backend) :])
        if backend == EAGER:
            return [self.backends[-1]]
        return list(self.backends) if backend == "auto" else [backend, *self.backends]

    def passes(self, use: GraphUse) -> list[Pass]:
        """The graph rewrites that make this device faster."""
        return []

    def coarse_products(self, dtype: torch.dtype) -> str | None:
        """Name the arithmetic in which the `fx` backend multiplies tensors of this type, if it isn't that type."""
        return None

    def prepare_kernels(self) -> None:
        """Start to build the `fx` backend's kernels, without waiting for them."""

    def eager_kernels(self) -> AbstractContextManager[Any]:
        """Inside this context, an eager module uses the vendor's kernels that torch doesn't choose by itself."""
        return nullcontext()

    def reference_kernels(self) -> AbstractContextManager[Any]:
        """Inside this context, the eager run for a check may use faster kernels that are verified against torch's."""
        return nullcontext()

    def run_exclusively(self, work: Callable[[], T]) -> T:
        """Run work that needs the device to itself. A background capture has a caller's thread run it."""
        return work() if self.is_host else background.run_in_foreground(self.turns, work)

    def card_count(self) -> int:
        """0 if devices of this kind aren't numbered."""
        return 0

    def make_default(self) -> None:
        """Make this the process's current card. Only a worker calls this, since it has its process to itself."""

    def refresh_constant(self, old: Tensor, fresh: Tensor) -> Tensor:
        """Give a program's constant its new value, and return the tensor to use from now on."""
        if old.is_mkldnn or not self.placement.has_addresses:
            return fresh
        if fresh.data_ptr() != old.data_ptr():  # otherwise both are views of the weight itself
            # Device graphs hold the address. Writing through `.data` leaves the weight's version counter alone.
            old.data.copy_(fresh)
        return old

    def upload(self, tensor: Tensor) -> Tensor:
        """Copy a CPU tensor to the device, without waiting for work that is already queued."""
        return tensor.to(self.torch_device)

    def pin(self, tensor: Tensor) -> Tensor:
        """Return a CPU tensor's values in host memory from which the device can copy while the host goes on."""
        return tensor

    def start_copies(self, copies: Sequence[tuple[Tensor, Tensor]]) -> object:
        """For each pair, copy the second tensor from the host into the first. Return an event for `wait_for_copies`.

        The copies begin after the work that is already queued, and may run beside the work that is queued later.
        """
        for target, source in copies:
            target.copy_(source)
        return None

    def wait_for_copies(self, event: object) -> None:
        """Order the work that is queued from now on after the copies that gave this event. The host doesn't wait."""

    def wait_for_all_copies(self) -> None:
        """Like `wait_for_copies`, for every copy that was started."""

    def flush(self) -> None:
        """Start any work that a lazy device has recorded but not yet launched."""

    def launch(self, results: Sequence[Tensor]) -> None:
        """Start the work that leads to these tensors."""
        self.flush()

    def synchronize(self) -> None:
        """Flush, and wait for the device. Errors of earlier work are raised here."""

    def random_state(self) -> Tensor:
        """A tensor that changes whenever random numbers are drawn from a default generator."""
        return torch.get_rng_state()

    def probe(self) -> None:
        """Raise if the device can't do a tiny computation."""
        ones = self.upload(torch.ones(4, 4))
        total = (ones @ ones).sum()
        self.synchronize()
        if total.item() != 64:
            raise RuntimeError(f"{self.name} computed a wrong result for a 4x4 matrix product")

    def still_works(self) -> bool:
        """After an error: whether the device can still do a tiny computation."""
        for _ in range(2):  # a lazy device may raise the earlier error once more
            try:
                self.probe()
                return True
            except Exception as error:
                log.debug("%s failed its probe: %s", self.name, error)
        return False

    def release_memory(self) -> None:
        """Give the allocator's unused memory back to the system."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        return host_memory()

    def peak_memory(self) -> int:
        return peak_resident_bytes()
