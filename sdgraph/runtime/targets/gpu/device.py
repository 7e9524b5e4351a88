"""What CUDA, ROCm and XPU share: torch gives them the same streams, graphs and allocator."""

import functools
from collections.abc import Sequence
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.runtime.device import Device, GraphUse
from sdgraph.runtime.passes.fuse_projections import fuse_projections, fuse_time_projections
from sdgraph.runtime.passes.plan import Pass
from sdgraph.runtime.passes.share_halves import share_halves
from sdgraph.runtime.passes.simplify import channels_last

_DEFAULT_POOL = (0, 0)


class GpuDevice(Device):
    api: Any  # torch.cuda or torch.xpu
    install_hint: str
    has_attention_kernels = False  # torch has several attention kernels here, and each can be called directly
    untimed_passes = (share_halves, fuse_projections, fuse_time_projections)  # these only save work

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        if not self.api.is_available():
            raise InputError(
                f"torch {torch.__version__} finds no {self.kind} device. "
                f"{self.install_hint}, or choose --device cpu; `sdgraph doctor` says more."
            )
        self.ordinal = self.api.current_device() if index is None else index
        if self.ordinal >= (count := self.api.device_count()):
            raise InputError(f"there is no device {self.name}: torch finds {count}, numbered from 0")

    @classmethod
    def is_present(cls) -> bool:
        return cls.api.is_available()

    @property
    def torch_device(self) -> torch.device:
        return torch.device(self.kind, self.ordinal)

    @property
    def searches_convolutions(self) -> bool:
        """Whether the convolution library can time its own algorithms quickly."""
        return False

    @property
    def prefers_channels_last(self) -> bool:
        """Whether convolutions get that layout when the two layouts weren't timed."""
        return True

    @property
    def has_memory_snapshot(self) -> bool:
        """Whether torch's allocator can list its segments, and the pool of each."""
        return False

    def selected(self) -> AbstractContextManager[Any]:
        """Make this card the current one. Otherwise torch's calls that name no card would open card 0."""
        return self.api.device(self.ordinal)

    def card_count(self) -> int:
        return self.api.device_count()

    def make_default(self) -> None:
        self.api.set_device(self.ordinal)

    def passes(self, use: GraphUse) -> list[Pass]:
        return [*self.untimed_passes, *([channels_last] if self.prefers_channels_last else [])]

    def upload(self, tensor: Tensor) -> Tensor:
        # A copy from pageable memory would wait for everything queued before it.
        return (self.pin(tensor) if tensor.is_cpu else tensor).to(self.torch_device, non_blocking=True)

    def pin(self, tensor: Tensor) -> Tensor:
        with self.selected():
            return tensor.contiguous().pin_memory()

    @functools.cached_property
    def _copy_stream(self) -> Any:
        return self.api.Stream(self.ordinal)

    def start_copies(self, copies: Sequence[tuple[Tensor, Tensor]]) -> object:
        with self.selected():
            self._copy_stream.wait_stream(self.api.current_stream(self.ordinal))
            with self.api.stream(self._copy_stream):
                for target, source in copies:
                    target.copy_(source, non_blocking=True)
            return self._copy_stream.record_event()

    def wait_for_copies(self, event: object) -> None:
        self.api.current_stream(self.ordinal).wait_event(event)

    def wait_for_all_copies(self) -> None:
        with self.selected():
            self.api.current_stream(self.ordinal).wait_stream(self._copy_stream)

    def synchronize(self) -> None:
        self.api.synchronize(self.ordinal)

    def random_state(self) -> Tensor:
        return torch.cat([torch.get_rng_state(), self.api.get_rng_state(self.ordinal)])

    def release_memory(self) -> None:
        with self.selected():
            self.api.empty_cache()

    def memory(self) -> tuple[int, int]:
        total = self.api.get_device_properties(self.ordinal).total_memory
        reserved = self.api.memory_reserved(self.ordinal)
        try:
            free = self.api.mem_get_info(self.ordinal)[0]
        except RuntimeError:  # some Intel GPUs can't say
            free = total - reserved
        return free + reserved - self.api.memory_allocated(self.ordinal) - self._idle_in_graph_pools(), total

    def _idle_in_graph_pools(self) -> int:
        """torch counts these bytes as reserved and not allocated, but only a device graph can use them."""
        segments = self.api.memory_snapshot() if self.has_memory_snapshot else ()
        return sum(
            segment["total_size"] - segment["allocated_size"]
            for segment in segments
            if segment["device"] == self.ordinal and tuple(segment["segment_pool_id"]) != _DEFAULT_POOL
        )

    def peak_memory(self) -> int:
        return self.api.max_memory_allocated(self.ordinal)
