"""A device as the runner sees it. Each kind overrides what differs."""

from __future__ import annotations

import os
import platform
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, Protocol, TypeVar

import torch
from torch import Tensor

from sdgraph._errors import SdgraphError
from sdgraph.host.logs import warn_once
from sdgraph.host.memory import host_memory, peak_resident_bytes
from sdgraph.runtime.graph.plan import Pass
from sdgraph.runtime.graph.structure import Tensors
from sdgraph.runtime.rungs import EAGER

from . import aside

T = TypeVar("T")

EXACT_TOLERANCE = 5e-4  # relative L2, where float32 really is float32

_LOCKS: defaultdict[str, threading.RLock] = defaultdict(threading.RLock)


@contextmanager
def graph_mode() -> Iterator[None]:
    # Inference tensors break lazy devices, and can't be refreshed outside inference mode. A trace has its own casts.
    with torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        yield


class Recording(Protocol):
    outputs: Tensors  # each replay overwrites them, and so may another graph's

    def replay(self) -> None: ...

    def close(self) -> None: ...


class Recorder(Protocol):
    def record(self, work: Callable[[], Tensors]) -> Recording:
        """Raises the first error, and leaves the device as it was."""


class Device:
    kind: str
    rungs: tuple[str, ...] = ("fx", EAGER)  # the ladder of `--backend auto`, best first
    is_host = False
    precision = "full"  # or "mixed": float32 graphs may multiply in fewer bits, where there is a way
    softmax_flavor = "1"  # exact or fast, where there is a choice
    default_dtype = torch.float16
    half_dtype = torch.float16  # what `--precision autocast` means
    traces_on_host = False  # a tensor without data can't stand for one of this device's
    # Stock modules can't run here: weights stay on the CPU, and only lowered graphs reach the device.
    weights_on_host = False
    has_addresses = True  # a lazy tensor has none, and a view of one is a computation of its own
    may_miss_writes = False  # a program may go on reading a weight's old values
    holds_values = True  # what depends only on held inputs is computed once per request
    # Variables with which a supervised worker is worth restarting, before the work moves to the CPU.
    restart_variables: dict[str, str] | None = None
    float32_tolerance = EXACT_TOLERANCE
    rounding_allowance = 2.0  # in half precision, a program may be this many times as far from float32 as eager

    def __init__(self, index: int | None = None) -> None:
        self.index = index
        self.name = self.kind if index is None else f"{self.kind}:{index}"
        self.lock = _LOCKS[self.kind]  # one capture or replay at a time, whatever the runner
        self._process = os.getpid()

    def follow_fork(self) -> None:
        """OpenMP's threads are gone in a forked child, which would wait for them for ever."""
        if self._process == os.getpid():
            return
        if not self.is_host:
            raise SdgraphError(f"{self.name} can't be used in a forked child; load there, or start it with 'spawn'")
        self._process = os.getpid()
        if torch.get_num_threads() > 1:
            warn_once("a forked child computes on one thread; start it with 'spawn' to use more")
            torch.set_num_threads(1)

    @classmethod
    def is_present(cls) -> bool:
        """Whether `--device auto` may choose it."""
        return False

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.name)

    @property
    def home(self) -> torch.device:
        """Where a module's weights belong."""
        return torch.device("cpu") if self.weights_on_host else self.torch_device

    @property
    def description(self) -> str:
        """The hardware model and driver, for cache keys and golden files."""
        return f"{self.kind} {platform.machine()}"

    @property
    def arithmetic(self) -> str:
        """What else decides the results here, for the key of a verdict."""
        return ""

    @property
    def has_bfloat16(self) -> bool:
        """In hardware, and not by emulation."""
        return False

    @property
    def recorder(self) -> Recorder:
        """Makes device graphs. Only a device with a `:plain` rung has one."""
        raise NotImplementedError(f"{self.name} has no device graphs")

    def ladder(self, backend: str) -> list[str]:
        """The rungs to try when `backend` is the top one."""
        if backend in self.rungs:
            return list(self.rungs[self.rungs.index(backend) :])
        if backend == "auto":
            return list(self.rungs)
        if backend == EAGER:
            return [self.rungs[-1]]
        return [backend, *self.rungs]

    def passes(self, for_compiler: bool) -> list[Pass]:
        """The rewrites that pay here. A compiler takes only ATen operators."""
        return []

    def recorded_passes(self) -> list[Pass]:
        """Those for a device graph, where starting a kernel from Python costs nothing."""
        return self.passes(for_compiler=False)

    def narrow_products(self, dtype: torch.dtype) -> str | None:
        """The type that its own rung multiplies such tensors in, if that is another."""
        return None

    def get_ready(self) -> None:
        """Begin, without waiting, what its own rung will need."""

    def own_kernels(self) -> AbstractContextManager[Any]:
        """For the duration, an untouched module gets the kernels that torch wouldn't choose by itself."""
        return nullcontext()

    def in_turn(self, work: Callable[[], T]) -> T:
        """Do work that needs the device to itself, also from a background capture."""
        return work() if self.is_host else aside.in_turn(self.kind, graph_mode()(work))

    def card_count(self) -> int:
        """0 if its devices have no numbers."""
        return 0

    def make_default(self) -> None:
        """Make this the process's current card. Only a worker may: the process is its own."""

    def refreshed(self, old: Tensor, fresh: Tensor) -> Tensor:
        """Bring a program's constant up to date, and return the tensor to use from now on."""
        if old.is_mkldnn or not self.has_addresses:
            return fresh
        if fresh.data_ptr() != old.data_ptr():  # else a view of a live weight
            # Device graphs hold the address. `.data` leaves alone a version counter shared with a weight.
            old.data.copy_(fresh)
        return old

    def upload(self, tensor: Tensor) -> Tensor:
        """Bring a host tensor here, without waiting for work already queued."""
        return tensor.to(self.torch_device)

    def wait_for_last_call(self) -> None:
        """Order this call's work after the last call's, which may be running on another stream."""

    def flush(self) -> None:
        """Start any work that is recorded but not yet launched."""

    def launch(self, results: Sequence[Tensor]) -> None:
        """Start the work that leads to these tensors."""
        self.flush()

    def synchronize(self) -> None:
        """Flush, and wait. Late errors surface here."""

    def random_state(self) -> Tensor:
        """Changes when a stage draws random numbers."""
        return torch.get_rng_state()

    def probe(self) -> None:
        """Raise if the device can't do a tiny computation."""
        ones = self.upload(torch.ones(4, 4))
        total = (ones @ ones).sum()
        self.synchronize()
        if total.item() != 64:
            raise RuntimeError(f"{self.name} computed a wrong result for a 4x4 matrix product")

    def release_memory(self) -> None:
        """Hand cached, unused memory back."""

    def memory(self) -> tuple[int, int]:
        """Free and total bytes."""
        return host_memory()

    def peak_memory(self) -> int:
        return peak_resident_bytes()
