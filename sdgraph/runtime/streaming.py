"""Runs blocks whose weights stay in host memory, for a network that is larger than its device.

Forward hooks bring a block's weights to the device for the time of its call. They run outside the block's graph.
Unlike a user's offloading hooks, they can give a block fixed addresses, so its device graph stays valid.

This file is in `sdgraph.runtime` because change detection skips that package's objects, and a streamer keeps changing.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from sdgraph.host.memory import host_memory

from .device import Device
from .guards.slots import Slot
from .guards.subclasses import is_wrapper
from .module import stand_in_for

BUFFER_COUNT = 2  # one block runs from one buffer while the next is copied into the other
_ALIGNMENT = 512  # bytes, as torch's allocator aligns a tensor; kernels are chosen by their operands' alignment
_UNPINNED_SHARE = 0.25  # of the host's memory


def _weight_slots(module: nn.Module) -> list[Slot]:
    """Where a module and its submodules keep their parameters and buffers."""
    holders = (holder for part in module.modules() for holder in (part._parameters, part._buffers))
    return [Slot(holder, name) for holder in holders for name, tensor in holder.items() if tensor is not None]


def weight_bytes(module: nn.Module) -> int:
    """The device memory that a module's parameters and buffers take."""
    return sum(_aligned_bytes(tensor) for weight in _weights(module) for tensor in _plain_tensors(weight).values())


def pin_weights(blocks: Sequence[nn.Module], device: Device) -> None:
    """Put the blocks' weights in the memory that the device copies fastest from, as far as the host can spare it.

    Pinned memory can't be paged out. The other blocks are still streamed, but the host waits for their copies.
    """
    for block in blocks if device.placement.has_addresses else ():
        free, total = host_memory()
        if free - 2 * weight_bytes(block) < _UNPINNED_SHARE * total:  # torch rounds a pinned size up to a power of two
            return
        for weight in _weights(block):
            for tensor in _plain_tensors(weight).values():
                tensor.data = device.pin(tensor.data)


def stream_blocks(blocks: Sequence[nn.Module], device: Device, repeats: bool) -> BlockStreamer:
    """The blocks' weights must be on the host. With `repeats`, the first blocks are expected to follow the last."""
    return (
        _BufferedStreamer(blocks, device, repeats) if device.placement.has_addresses else BlockStreamer(blocks, device)
    )


class BlockStreamer:
    """Moves each block to the device and back. Its weights get other storage each time, so no graph can record them."""

    def __init__(self, blocks: Sequence[nn.Module], device: Device) -> None:
        self._blocks, self._device = blocks, device
        self._running: int | None = None  # the index of a block that may have weights on the device
        self._hooks: list[Any] = []

    def install(self) -> None:
        for index, block in enumerate(self._blocks):
            self._hooks.append(block.register_forward_pre_hook(functools.partial(self._before_call, index)))
            self._hooks.append(block.register_forward_hook(functools.partial(self._after_call, index)))

    def is_current(self) -> bool:
        """False if a block has gained or lost a weight, as with a new LoRA. A new streamer is then needed."""
        return True

    def settle(self) -> None:
        """Call this when the network has run, or was interrupted. Afterwards every block has its host weights."""
        self._end_call()

    def expect_writes(self) -> None:
        """Call this before changing the values of the host's weights."""

    def close(self) -> None:
        self.settle()
        for hook in self._hooks:
            hook.remove()

    def _before_call(self, index: int, *_: object) -> None:
        self._end_call()  # after an exception, torch has not called the last block's second hook
        self._running = index
        self._swap_in(index)

    def _after_call(self, index: int, *_: object) -> None:
        self._end_call()

    def _end_call(self) -> None:
        if self._running is not None:
            self._swap_out(self._running)
            self._running = None

    def _swap_in(self, index: int) -> None:
        self._blocks[index].to(self._device.weight_device)

    def _swap_out(self, index: int) -> None:
        self._blocks[index].to("cpu")


@dataclass
class _Buffer:
    memory: Tensor
    block: int | None = None  # whose weights it has, once `copied` has happened
    copied: object = None  # the event that follows the latest copy into it


class _StreamedWeights:
    """One block's weights on the host, and the views of a buffer that stand in for them during the block's calls."""

    def __init__(self, block: nn.Module, memory: Tensor) -> None:
        self.slots = _weight_slots(block)
        self.on_host: list[Tensor] = [slot.get() for slot in self.slots]
        self.copies: list[tuple[Tensor, Tensor]] = []  # the target and the source of each
        stand_ins, start = {}, 0
        for weight in _weights(block):
            views = {}
            for name, tensor in _plain_tensors(weight).items():
                views[name] = memory[start : start + tensor.nbytes].view(tensor.dtype).view(tensor.shape)
                start += _aligned_bytes(tensor)
                # A write through `.data` moves no version counter, so the block's program sees no changed weight.
                self.copies.append((views[name].data, tensor))
            stand_ins[id(weight)] = _with_tensors(weight, views)
        self.on_device = [stand_ins[id(weight)] for weight in self.on_host]

    def swap(self, old: list[Tensor], new: list[Tensor]) -> None:
        """A slot that the block has assigned another tensor to keeps that tensor."""
        for slot, expected, tensor in zip(self.slots, old, new, strict=True):
            if slot.get() is expected:
                slot.set(tensor)


class _BufferedStreamer(BlockStreamer):
    """Copies the blocks into fixed buffers in turn. A block always has the same addresses, and keeps its device graph.

    That is safe because a program on a GPU keeps nothing that was computed from a weight.
    """

    def __init__(self, blocks: Sequence[nn.Module], device: Device, repeats: bool) -> None:
        super().__init__(blocks, device)
        self._repeats = repeats
        self._version: int | None = None  # of the running block's buffer, whose views all share that counter
        sizes = [max(map(weight_bytes, blocks[first::BUFFER_COUNT]), default=0) for first in range(BUFFER_COUNT)]
        self._buffers = [_Buffer(torch.empty(size, dtype=torch.uint8, device=device.weight_device)) for size in sizes]
        self._weights = [_StreamedWeights(block, self._buffer(index).memory) for index, block in enumerate(blocks)]

    def is_current(self) -> bool:
        return all(
            [id(slot.get()) for slot in _weight_slots(block)] == list(map(id, weights.on_host))
            for block, weights in zip(self._blocks, self._weights, strict=True)
        )

    def settle(self) -> None:
        super().settle()
        self._device.wait_for_all_copies()  # if a buffer is freed now, its next user must come after the last copy

    def expect_writes(self) -> None:
        for buffer in self._buffers:
            buffer.block = None
        self._device.synchronize()  # a copy may still be reading the host's weights

    def _swap_in(self, index: int) -> None:
        for wanted in range(index, min(index + BUFFER_COUNT, len(self._blocks))):
            self._start_copy(wanted)
        self._device.wait_for_copies(self._buffer(index).copied)
        weights, self._version = self._weights[index], self._buffer(index).memory._version
        weights.swap(weights.on_host, weights.on_device)

    def _swap_out(self, index: int) -> None:
        weights = self._weights[index]
        if self._version not in (None, self._buffer(index).memory._version):  # the block wrote to one of its tensors
            for on_device, on_host in weights.copies:
                on_host.data.copy_(on_device)
        self._version = None
        weights.swap(weights.on_device, weights.on_host)

    def _after_call(self, index: int, *_: object) -> None:
        """The block's work is queued, so its buffer can be given to the next block that uses it."""
        self._end_call()
        if index + BUFFER_COUNT < len(self._blocks):
            self._start_copy(index + BUFFER_COUNT)
        elif self._repeats:
            self._start_copy(index % BUFFER_COUNT)

    def _start_copy(self, index: int) -> None:
        if (buffer := self._buffer(index)).block != index:
            buffer.block = None  # Ctrl-C may leave it half written
            buffer.copied = self._device.start_copies(self._weights[index].copies)
            buffer.block = index

    def _buffer(self, index: int) -> _Buffer:
        return self._buffers[index % BUFFER_COUNT]


def _weights(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(), *module.buffers()]


def _plain_tensors(weight: Any) -> dict[str, Tensor]:
    """The tensors that a quantised weight wraps, such as its codes and scales, by name; or else the weight itself."""
    return (
        {name: getattr(weight, name) for name in weight.__tensor_flatten__()[0]} if is_wrapper(weight) else {"": weight}
    )


def _with_tensors(weight: Any, tensors: dict[str, Tensor]) -> Tensor:
    """A weight like this one, whose `_plain_tensors` are these."""
    if not is_wrapper(weight):
        return stand_in_for(weight, tensors[""])
    rebuilt = weight.__tensor_unflatten__(tensors, weight.__tensor_flatten__()[1], weight.shape, weight.stride())
    vars(rebuilt).update(vars(weight) | tensors)
    return rebuilt


def _aligned_bytes(tensor: Tensor) -> int:
    return -(-tensor.nbytes // _ALIGNMENT) * _ALIGNMENT
