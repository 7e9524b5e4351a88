"""One call of a source: its key, and its one run on the caller's own objects."""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from torch import Tensor

from sdgraph.runtime.graph import edits, structure

from .source import Source

_thread = threading.local()


def inside_stage() -> bool:
    """Whether this thread is running a stage's own code. A stage called from there runs inline."""
    return getattr(_thread, "depth", 0) > 0


@contextlib.contextmanager
def running_inline() -> Iterator[None]:
    _thread.depth = getattr(_thread, "depth", 0) + 1
    try:
        yield
    finally:
        _thread.depth -= 1


class Call:
    def __init__(self, source: Source, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Raises OpaqueValueError if an argument can't be part of a key."""
        self.source, self.args, self.kwargs = source, args, kwargs
        self.inputs: list[Tensor] = []
        self.loose = structure.Loose()
        self.outline = structure.flatten((args, kwargs), self.inputs, self.loose)
        kind = source.device.home.type
        self.autocast = torch.get_autocast_dtype(kind) if torch.is_autocast_enabled(kind) else None
        self.aliases = _aliases(self.inputs)  # code may ask whether two of them are one
        self.layouts = tuple(map(_layout, self.inputs))
        shared = (self.aliases, _aliases(self.loose.containers))
        self.key = (self.outline, self.layouts, shared, self.autocast, _settings())
        self.results: list[Any] = []  # empty until it has run

    @functools.cached_property
    def numbers(self) -> tuple[Any, ...]:
        """The source's numbers as they were before the call, and then the arguments'."""
        return (*self.source.watch.state.numbers, *self.loose.numbers)

    def forget_numbers(self) -> None:
        vars(self).pop("numbers", None)

    def run(self, on_host: bool) -> Any:
        """However often this is asked for, the caller's code runs once."""
        if not self.results:
            source = self.source
            with running_inline(), source.on_host() if on_host else source.device.own_kernels():
                is_placed = not on_host or all(tensor.is_cpu for tensor in self.inputs)
                self.results.append(source.target(*self.args, **self.kwargs) if is_placed else self._run_on_copies())
        return self.results[0]

    def _run_on_copies(self) -> Any:
        copies = with_aliases([tensor.cpu() for tensor in self.inputs], self.aliases)
        args, kwargs = moved = structure.rebuild(self.outline, iter(copies), iter(self.loose.numbers))
        editor = edits.Editor(moved)
        outputs: list[Tensor] = []
        outline = structure.flatten((self.source.target(*args, **kwargs), editor.edits()), outputs)
        result, made = structure.rebuild(outline, map(self.source.device.upload, outputs))
        edits.apply(made, self.loose.containers)
        for original, copy in zip(self.inputs, copies, strict=True):
            if copy is not original and not copy.is_inference() and copy._version:
                original.copy_(copy)
        return result


def with_aliases(tensors: list[Tensor], aliases: tuple[int, ...] | None) -> list[Tensor]:
    return tensors if aliases is None else [tensors[first] for first in aliases]


def _aliases(things: list[Any]) -> tuple[int, ...] | None:
    """Where each first stands, if any stands twice."""
    ids = list(map(id, things))
    return None if len(set(ids)) == len(ids) else tuple(map(ids.index, ids))


def _layout(tensor: Tensor) -> Hashable:
    strides = None if tensor.is_contiguous() else tensor.stride()
    return (tuple(tensor.shape), tensor.dtype, tensor.device, strides, type(tensor))


def _settings() -> Hashable:
    """Global settings that change what a recorded operator does."""
    try:
        precision: Hashable = (torch.get_float32_matmul_precision(), torch.backends.cudnn.allow_tf32)
    except RuntimeError:  # the newer per-backend settings are in use, and forbid reading these
        precision = (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.fp32_precision)
    return (precision, torch.get_default_dtype())
