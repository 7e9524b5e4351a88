"""Intel Gaudi. Its plug-in for torch, which Intel calls the bridge, is in lazy or in eager mode for a whole process.

HPU graphs exist only in lazy mode.
"""

import functools
import importlib
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.diagnosis.versions import library_versions
from sdgraph.runtime.backends.device_graph import collector_paused
from sdgraph.runtime.device import Device, GraphUse, Placement
from sdgraph.runtime.guards import libraries
from sdgraph.runtime.passes.fuse_projections import fuse_projections
from sdgraph.runtime.passes.plan import Pass
from sdgraph.runtime.policy import EAGER, HOST
from sdgraph.runtime.signature import Tensors

from .attention import FusedAttention, gaudi_attention

_COMPILED = "compile:hpu_backend"
_BRIDGES_ATTRIBUTES = ("custom_name", "names_hook", "checked_parameters", "_forward_hooks_always_called")
_SOFTMAX_MODES = {"0": "None", "1": "fast"}


class HpuRecording:
    def __init__(self, graph: Any, outputs: Tensors) -> None:
        self._graph, self.outputs = graph, outputs

    def replay(self) -> None:
        self._graph.replay()

    def close(self) -> None:
        self.outputs = ()
        self._graph.reset()


class HpuRecorder:
    """An HPU graph needs no warm-up and no side stream. `dry_run` isn't used, since `reset` can't undo it."""

    def __init__(self, new_graph: Callable[[], Any], synchronize: Callable[[], None]) -> None:
        self._new_graph, self._synchronize = new_graph, synchronize

    def wait_for_last_replay(self) -> None:
        """All replays run on one stream."""

    def record(self, work: Callable[[], Tensors]) -> HpuRecording:
        self._synchronize()
        with collector_paused():
            graph = self._new_graph()
            try:
                graph.capture_begin()
                # A replay refreshes the tensors that the graph computed, and a mere view isn't one.
                outputs = [output.clone() for output in work()]
                graph.capture_end()
            except BaseException:
                # A failed `capture_end` leaves the whole device marked as capturing, until the reset.
                for step in (graph.capture_end, graph.reset, self._synchronize):
                    with suppress(Exception):
                        step()
                raise
        return HpuRecording(graph, outputs)


def _bridge(name: str) -> Any:
    return importlib.import_module(f"habana_frameworks.torch.{name}")


class GaudiDevice(Device):
    kind = "hpu"
    default_dtype = half_dtype = torch.bfloat16
    float32_tolerance = 2e-2  # its matrix engine may round float32 inputs
    compiles_eager_mode = True
    placement = Placement(traces_on_host=True, has_addresses=False, may_miss_writes=True)

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        try:
            self._core, self.api = _bridge("core"), _bridge("hpu")
            self._attention = _bridge("hpex.kernels").FusedSDPA
        except ModuleNotFoundError as error:
            raise InputError(
                f"device hpu needs Intel's Gaudi software and its build of torch ({error}); "
                "install them, or choose --device cpu"
            ) from error
        except (AssertionError, ImportError, OSError) as error:  # it asserts that torch is the one it was built for
            raise InputError(
                f"Gaudi's bridge refused to load: {error}. Install the torch that came with it; "
                "with the ordinary torch, set PT_HPU_LAZY_MODE=0."
            ) from error
        if not self.api.is_available():
            raise InputError("Gaudi's software finds no card; see `hl-smi`, or choose --device cpu")
        if index:
            raise InputError(f"a process has one Gaudi card: use --device hpu with HABANA_VISIBLE_MODULES={index}")
        # The bridge patches nn.Module, hooks every submodule and wraps every parameter. None of that changes a result.
        libraries.overlook("habana_frameworks", _BRIDGES_ATTRIBUTES)
        self.is_lazy = bool(_bridge("utils.internal").is_lazy())
        # In lazy mode the eager backend runs the module as it is, with one mark_step after each call.
        self.backends = ("hpu", "hpu:plain", EAGER, HOST) if self.is_lazy else (_COMPILED, EAGER, HOST)
        self.restart_variables = {"PT_HPU_LAZY_MODE": "0"} if self.is_lazy else None

    @property
    def description(self) -> str:
        release = getattr(importlib.import_module("habana_frameworks.torch"), "__version__", "")
        return f"hpu {self.api.get_device_name()}, {'lazy' if self.is_lazy else 'eager'} mode {release}".strip()

    @property
    def numerics(self) -> str:
        return f"bridge {library_versions().get('habana-torch-plugin')}, softmax {self.softmax_flavor}"

    @functools.cached_property
    def recorder(self) -> HpuRecorder:
        return HpuRecorder(self.api.HPUGraph, self.synchronize)

    def fallback_chain(self, backend: str) -> list[str]:
        if self.is_lazy and backend.startswith("compile"):
            raise InputError("torch.compile doesn't run in Gaudi's lazy mode; set PT_HPU_LAZY_MODE=0")
        if not self.is_lazy and backend in ("hpu", "hpu:plain", "compile"):
            backend = _COMPILED
        return super().fallback_chain(backend)

    def passes(self, use: GraphUse) -> list[Pass]:
        return [fuse_projections, gaudi_attention(self._attention, _SOFTMAX_MODES[self.softmax_flavor])]

    def eager_kernels(self) -> FusedAttention:
        return FusedAttention(self._attention, _SOFTMAX_MODES[self.softmax_flavor], self.torch_device.type)

    def refresh_constant(self, old: Tensor, fresh: Tensor) -> Tensor:
        # Not through `.data`: that is another lazy tensor, which a recorded graph doesn't read.
        return old if fresh is old else old.copy_(fresh)

    def card_count(self) -> int:
        return self.api.device_count()

    def upload(self, tensor: Tensor) -> Tensor:
        return tensor.to(self.torch_device, non_blocking=True)

    def flush(self) -> None:
        self._core.mark_step()

    def synchronize(self) -> None:
        self.flush()
        self.api.synchronize()

    def memory(self) -> tuple[int, int]:
        statistics = self.api.memory_stats()
        return statistics["Limit"] - statistics["InUse"], statistics["Limit"]

    def peak_memory(self) -> int:
        return self.api.memory_stats()["MaxInUse"]
