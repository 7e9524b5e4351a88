"""torch.cuda and torch.xpu, with the faults of the oldest torch that has graphs."""

import collections
import contextlib
import itertools
import threading
import weakref
from types import SimpleNamespace

import torch

from .card import Card, HostReads, Tape, place_tensors

ILLEGAL_ADDRESS = "CUDA error: an illegal memory access was encountered"
_PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "linear", "matmul")


class Workspace:
    """cuBLAS's scratch memory. It lasts while its stream keeps it, or while the pool that it came from is in use."""

    def __init__(self, pool):
        self.pool = pool


class Stream:
    """Work runs at once here. A vector clock says which work of other streams a real card would have finished."""

    def __init__(self, card):
        self.card, self.workspace = card, None
        self.clock = collections.Counter()  # for each stream, how many of its operations come before this one's next

    def record_event(self):
        return self.clock.copy()

    def wait_event(self, event):
        self.clock |= event

    def follows(self, other, time):
        return max(self.clock[other], self.card.finished[other]) >= time

    def wait_stream(self, other):
        self.wait_event(other.record_event())
        if self.card.last_replay_stream is other:
            self.card.last_replay_stream = None


class Graph:
    def __init__(self, card):
        self.card, self.tape, self.pool, self.invalid, self.ready = card, None, None, False, False
        self.stream = None

    def capture_begin(self, pool=None, **options):
        card = self.card
        if options and card.name == "xpu":
            raise TypeError("capture_begin() got an unexpected keyword argument 'capture_error_mode'")
        if card.current_stream() is card.default_stream:
            raise RuntimeError("CUDA graphs must be captured on a non-default stream")
        if card.tape is not None or card.routed_to is not None:
            raise RuntimeError("captures_underway.empty() INTERNAL ASSERT FAILED")
        if pool in card.pools and not card.pools[pool]:
            raise RuntimeError("use_count > 0 INTERNAL ASSERT FAILED")
        card.trip("begin")
        card.events.append("capture")
        card.pools.setdefault(pool, weakref.WeakSet()).add(self)
        card.routed_to = self.pool = pool
        self.stream = card.current_stream()
        card.generator_is_capturing = True
        card.tape = self.tape = Tape(card, self.host_sync)
        self.modes = contextlib.ExitStack()
        self.modes.enter_context(self.tape)
        self.modes.enter_context(HostReads(self.host_sync))
        card.on_sync = self.host_sync

    def host_sync(self):
        if self.card.name != "rocm":  # older HIP reports nothing
            self.invalid = True
            raise RuntimeError("CUDA error: operation not permitted when stream is capturing")

    def capture_end(self):
        card = self.card
        if self.tape is None or card.tape is not self.tape:
            raise RuntimeError("CUDA error: the operation cannot be performed in the present state")
        self.modes.close()
        card.tape = card.on_sync = None
        self.tape.scramble()  # a capture runs nothing
        if self.invalid:
            raise RuntimeError("CUDA error: operation failed due to a previous error during capture")
        card.trip("end")
        card.routed_to, card.generator_is_capturing, self.ready = None, False, True

    def replay(self):
        card = self.card
        assert self.ready, "replay without a preceding successful capture"
        assert card.last_replay_stream in (None, card.current_stream()), "two streams use one pool at once"
        workspace = getattr(self.tape, "workspace", None)
        if workspace and workspace is not self.stream.workspace and workspace.pool != self.pool:
            card.fail("sync", ILLEGAL_ADDRESS, times=None)
            raise RuntimeError(ILLEGAL_ADDRESS)
        card.trip("replay")
        card.events.append("replay")
        card.last_replay_stream = card.current_stream()
        if card.last_replayed() not in (None, self) and card.last_replayed().pool == self.pool:
            card.last_replayed().tape.scramble()  # our scratch space overlaps its outputs
        card.last_replayed = weakref.ref(self)
        self.tape.replay()

    def reset(self):
        if self.stream:
            self.stream.workspace = None  # whatever other graphs use it
        self.card.pools.get(self.pool, set()).discard(self)
        self.pool, self.tape, self.ready = None, None, False


class GpuDevice(Card):
    def __init__(self, name):
        super().__init__()
        self.name, self.pools, self.routed_to, self.on_sync = name, {}, None, None
        self.default_stream, self._thread, self._handles = Stream(self), threading.local(), itertools.count(1)
        self.last_replay_stream, self.last_replayed = None, lambda: None
        self.generator_is_capturing, self.chip = False, {"major": 7, "gcnArchName": "gfx1030"}
        self.streams, self.cards, self.current, self.opened = [], 1, 0, set()
        self.finished = collections.Counter()  # the clock of the last `synchronize`
        self.last_uses = {}  # for memory that a side stream has uploaded to, the time of each stream's last use
        self.races = []
        self.idle_in_pool = 0  # bytes that the graphs' pool has reserved, and no tensor takes
        self.CUDAGraph = self.XPUGraph = lambda: Graph(self)
        vendor = {"cuda": "CUDA", "rocm": "HIP", "xpu": "XPU"}[name]
        self.out_of_memory = f"{vendor} out of memory. Tried to allocate 2.50 GiB. GPU 0 has a total capacity of 16 GiB"

    def error(self, message):
        return (torch.OutOfMemoryError if "out of memory" in message else RuntimeError)(message)

    def on_record(self, tape, function):
        name = getattr(function, "__name__", "").partition(".")[0]
        if name in _PRODUCTS and self.name != "xpu":
            stream = self.current_stream()
            tape.workspace = stream.workspace = stream.workspace or Workspace(self.routed_to)

    def on_upload(self, target, non_blocking):
        if non_blocking and self.current_stream() is not self.default_stream:
            self.last_uses.setdefault(target.untyped_storage().data_ptr(), {})

    def on_use(self, tensors):
        """Two streams may use an uploaded buffer only one after the other. A capture runs nothing."""
        stream = self.current_stream()
        for tensor in tensors if self.last_uses and self.tape is None else ():
            if (uses := self.last_uses.get(tensor.untyped_storage().data_ptr())) is not None:
                if not all(stream.follows(*use) for use in uses.items()):
                    is_compute = stream is self.default_stream
                    self.races.append("read before its copy ended" if is_compute else "overwritten while in use")
                stream.clock[stream] += 1
                uses[stream] = stream.clock[stream]

    def on_free(self, address):
        if not all(self.default_stream.follows(*use) for use in self.last_uses.pop(address, {}).items()):
            self.races.append("freed during a copy")

    def overlapping_bytes(self):
        pools = ([graph.tape.made_bytes for graph in graphs if graph.tape] for graphs in self.pools.values())
        return sum(sum(sizes) - max(sizes, default=0) for sizes in pools)

    def drop_workspaces(self):
        for stream in self.streams:
            stream.workspace = None

    @property
    def live_graphs(self):
        return sum(map(len, self.pools.values()))

    def assert_clean(self):
        assert self.tape is None and self.routed_to is None and not self.races, set(self.races)
        assert self.current_stream() is self.default_stream

    def is_available(self):
        return True

    def device_count(self):
        return self.cards

    def current_device(self):
        return self.current

    def set_device(self, index):
        self.current = index

    @contextlib.contextmanager
    def device(self, index):
        before, self.current = self.current, index
        try:
            yield
        finally:
            self.current = before

    def pin(self, tensor):
        self.events.append("pin")
        self.opened.add(self.current)
        return tensor.clone()

    def get_device_properties(self, index):
        return SimpleNamespace(
            name=f"{self.name} double", total_memory=self.memory()[2], driver_version="1", **self.chip
        )

    def Stream(self, device=None):
        self.streams.append(Stream(self))
        return self.streams[-1]

    def current_stream(self, device=None):
        return getattr(self._thread, "stream", self.default_stream)

    @contextlib.contextmanager
    def stream(self, stream):
        self.opened.add(self.current)  # torch looks up the current card's stream too
        before, self._thread.stream = self.current_stream(), stream
        stream.workspace = stream.workspace or Workspace(None)  # the first product on a stream takes one
        try:
            yield
        finally:
            self._thread.stream = before

    def is_current_stream_capturing(self):
        return self.tape is not None

    def graph_pool_handle(self):
        return (0, next(self._handles))

    def synchronize(self, device=None):
        if self.on_sync:
            self.on_sync()
        self.events.append("sync")
        for stream in (self.default_stream, *self.streams):
            self.finished |= stream.clock
        self.last_replay_stream = None
        self.trip("sync")

    def empty_cache(self):
        assert self.routed_to is None, "captures_underway.empty() would abort the process"
        self.events.append("empty_cache")
        self.opened.add(self.current)

    def end_allocate_to_pool(self, device, pool):
        if self.routed_to != pool:
            raise RuntimeError("endAllocatePool: not currently recording to mempool_id")
        self.routed_to = None

    def get_rng_state(self, device):
        return torch.zeros(16, dtype=torch.uint8)

    def mem_get_info(self, device):
        used, _, total = self.memory()
        return total - used - self.idle_in_pool, total

    def memory_reserved(self, device):
        return self.memory()[0] + self.idle_in_pool

    def memory_allocated(self, device):
        return self.memory()[0]

    def get_allocator_backend(self):
        return "native"

    def memory_snapshot(self):
        used = self.memory()[0]
        return [
            {"device": 0, "segment_pool_id": (0, 0), "total_size": used, "allocated_size": used},
            {"device": 0, "segment_pool_id": (0, 1), "total_size": self.idle_in_pool, "allocated_size": 0},
        ]

    def max_memory_allocated(self, device):
        return self.memory()[1]


def install(monkeypatch, name):
    from sdgraph.runtime.targets.gpu.vendors import CudaDevice, XpuDevice

    card, device_class = GpuDevice(name), XpuDevice if name == "xpu" else CudaDevice
    monkeypatch.setattr(device_class, "api", card)
    monkeypatch.setenv("SDGRAPH_TUNE", "0")  # see timing.py
    place_tensors(monkeypatch, device_class, card)
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda self: card.pin(self))
    monkeypatch.setattr(torch._C, "_cuda_clearCublasWorkspaces", card.drop_workspaces, raising=False)
    monkeypatch.setattr(torch._C, f"_{device_class.kind}_endAllocateToPool", card.end_allocate_to_pool, raising=False)
    monkeypatch.setattr(torch._C, f"_{device_class.kind}_releasePool", lambda device, pool: None, raising=False)
    card.stand_in_for_compiler(monkeypatch, ["inductor"])
    return card
