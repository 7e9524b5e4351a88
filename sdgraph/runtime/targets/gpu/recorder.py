"""Stream capture on CUDA, ROCm and XPU.

`capture_begin` and `capture_end` are called directly. torch's context managers leave the wrong stream current when
`capture_end` fails.
"""

from __future__ import annotations

import functools
import os
import warnings
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext, suppress
from typing import Any

import torch

from sdgraph.runtime.backends.device_graph import collector_paused
from sdgraph.runtime.device import GraphUse
from sdgraph.runtime.passes.plan import Pass
from sdgraph.runtime.signature import Tensors

from .device import GpuDevice
from .tuning.tune import tune

_WARM_UP_RUNS = 2  # the first compiles and picks kernels; the second runs what it picked


class RecordingGpuDevice(GpuDevice):
    @functools.cached_property
    def recorder(self) -> StreamRecorder:
        with self.selected():
            return StreamRecorder(self)

    def passes(self, use: GraphUse) -> list[Pass]:
        if use != "recorded" or os.environ.get("SDGRAPH_TUNE") == "0":
            return super().passes(use)
        return [*self.untimed_passes, functools.partial(tune, device=self)]

    def capturable_kernels(self) -> AbstractContextManager[Any]:
        """Inside this context, torch uses only kernels that a graph can record."""
        return nullcontext()

    def drop_workspaces(self) -> None:
        """Make libraries let go of the scratch memory that they keep for each stream."""

    def new_graph(self) -> Any:
        raise NotImplementedError

    def begin_capture(self, graph: Any, pool: Any) -> None:
        graph.capture_begin(pool=pool)


class StreamRecording:
    def __init__(self, recorder: StreamRecorder, graph: Any, pool: Any, outputs: Tensors) -> None:
        self._recorder, self._graph, self.pool, self.outputs = recorder, graph, pool, outputs

    def replay(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        self._recorder.in_pool.discard(self)
        self.outputs = ()
        try:
            self._recorder.device.synchronize()  # a replay may still be running
        finally:
            self._graph.reset()


class StreamRecorder:
    """All of its graphs share one memory pool, so they must never run at the same time."""

    def __init__(self, device: RecordingGpuDevice) -> None:
        self.device, self._api = device, device.api
        self.in_pool: weakref.WeakSet[StreamRecording] = weakref.WeakSet()
        self._stream = self._api.Stream(device.ordinal)
        self._last_stream = self._api.current_stream(device.ordinal)

    def wait_for_last_replay(self) -> None:
        """A lock orders the threads' calls, but not the work on their streams."""
        current = self._api.current_stream(self.device.ordinal)
        if current != self._last_stream:
            current.wait_stream(self._last_stream)
            self._last_stream = current

    def record(self, work: Callable[[], Tensors]) -> StreamRecording:
        # A pool's handle may not be used again once its last graph is gone.
        neighbour = next(iter(self.in_pool), None)
        pool = neighbour.pool if neighbour else self._api.graph_pool_handle()
        self.device.synchronize()
        with self.device.selected(), self.device.capturable_kernels(), self._api.stream(self._stream):
            for _ in range(_WARM_UP_RUNS):  # on this very stream: libraries make a handle for each
                work()
            self.device.synchronize()
            # Closing a graph frees its stream's cuBLAS workspace. So each graph must allocate its own, from the pool.
            self.device.drop_workspaces()
            self.device.release_memory()  # the pool can't use what the warm-up left cached
            try:
                graph, outputs = self._capture(work, pool)
            except BaseException:
                self.in_pool.clear()  # later graphs get a new pool; the existing ones go on working
                self._release_generator()
                raise
            finally:
                self.device.drop_workspaces()
        recording = StreamRecording(self, graph, pool, outputs)
        self.in_pool.add(recording)
        return recording

    def _capture(self, work: Callable[[], Tensors], pool: Any) -> tuple[Any, Tensors]:
        with collector_paused():
            graph = self.device.new_graph()
            try:
                self.device.begin_capture(graph, pool)
                outputs = work()
                graph.capture_end()
            except BaseException:
                self._unwind(graph, pool)
                raise
        return graph, outputs

    def _release_generator(self) -> None:
        """In older torch the random generator refuses to work until some capture ends well."""
        with suppress(Exception), warnings.catch_warnings():
            warnings.simplefilter("ignore")  # that the graph is empty
            self._capture(tuple, self._api.graph_pool_handle())[0].reset()

    def _unwind(self, graph: Any, pool: Any) -> None:
        """Each step may fail in turn, and none may hide the first error."""
        with suppress(Exception):
            if self._api.is_current_stream_capturing():
                graph.capture_end()
        with suppress(Exception):
            graph.reset()
        with suppress(Exception):  # before torch 2.14 a failed capture_end leaves allocations routed to the pool
            getattr(torch._C, f"_{self.device.kind}_endAllocateToPool")(self.device.ordinal, pool)
            getattr(torch._C, f"_{self.device.kind}_releasePool")(self.device.ordinal, pool)
        with suppress(Exception):
            self.device.synchronize()
