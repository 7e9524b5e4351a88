"""Builds a program with the workarounds that its backend is known to need. If the build fails, it bisects the graph.

The trials run in this process, since on Gaudi, TPUs and Tenstorrent's cards no second process can open the device.
"""

import contextlib
import functools
import logging
import time
import traceback
from dataclasses import replace
from itertools import starmap

from torch import fx

from sdgraph._errors import CaptureError, DeviceLostError, RestartNeeded
from sdgraph.diagnosis.matcher import UNKNOWN, is_out_of_memory, needs_new_process
from sdgraph.host.disk_cache import digest
from sdgraph.reporting.events import BuildEnded, BuildStarted
from sdgraph.reporting.faults import BisectionResult, Conclusion, Fault
from sdgraph.reporting.report import fallback_entry
from sdgraph.runtime.cache import Capture, GraphEntry
from sdgraph.runtime.capture import CaptureAttempt
from sdgraph.runtime.check import MismatchError, TooCoarseError
from sdgraph.runtime.engine import Engine
from sdgraph.runtime.guards.unread import OptionReadError
from sdgraph.runtime.passes.simplify import reads_strides
from sdgraph.runtime.program import graph_mode
from sdgraph.runtime.signature import OpaqueValueError, SideEffectError, Tensors
from sdgraph.runtime.specialization import Backend, NotCachedError
from sdgraph.runtime.trace import storage
from sdgraph.runtime.trace.tracing import Trace, TraceError

from . import reproducer
from .graphs import module_of, operands_of
from .partition import BackendWithWorkarounds, Partition
from .search import MOST_FAULTS, Search
from .trials import Trials

log = logging.getLogger("sdgraph")

_UNTRACEABLE = (TraceError, SideEffectError, OpaqueValueError, OptionReadError, NotCachedError)
_NOT_OF_AN_OPERATOR = (*_UNTRACEABLE, TooCoarseError, CaptureError, DeviceLostError, RestartNeeded)


class Recovery:
    """For one attempt to build one cache entry's program on one backend."""

    def __init__(self, engine: Engine, attempt: CaptureAttempt, backend: Backend, entry: GraphEntry) -> None:
        self._engine, self._attempt, self._backend, self._entry = engine, attempt, backend, entry
        self._device, self._module = attempt.specialization.device, attempt.specialization.module
        self._known = engine.known_faults(backend.name, self._device)
        self._has_announced = False
        # A new program is checked against eager. Gaudi's eager mode would meet the known faults too, and might hang.
        attempt.specialization.eager_on_host |= self._device.compiles_eager_mode and bool(self._known.faults)

    def build(self) -> tuple[Capture, Tensors]:
        """Return a checked program and its outputs. If no workaround helps, set `entry.bisection` and raise."""
        faults_found = 0
        while True:
            try:
                return self._build_once()
            except Exception as error:
                is_hopeless = faults_found == MOST_FAULTS
                result = BisectionResult(Conclusion.NO_WORKAROUND) if is_hopeless else self._bisect(error)
                if result is None or result.conclusion is not Conclusion.WORKED_AROUND:
                    self._entry.bisection = result
                    if self._attempt.specialization.eager_on_host:
                        self._attempt.forget_result_from_host()
                    raise
                faults_found += 1

    def _build_once(self) -> tuple[Capture, Tensors]:
        stage, partition = self._attempt.specialization, self._partition()
        faults = list(starmap(self._as_met_here, partition.applied.items())) if partition else []
        if self._engine.fallbacks.strict:
            self._note(faults)  # raises CaptureError if there is one, and so saves the build
        stage.on_lower = self._announce
        if self._device.compiles_eager_mode and self._engine.fallbacks.can_restart and (trace := self._trace()):
            self._announce(trace)  # the check's eager run comes before the build, and may be what crashes
        try:
            built = self._build_with(partition)
        except BaseException as error:
            if not needs_new_process(error):
                self._end_announcement()
            raise
        finally:
            stage.on_lower = self._attempt.specialization.on_lower = None  # the build may have replaced `stage`
        self._end_announcement()
        self._note(faults)
        return built

    def _build_with(self, partition: Partition | None) -> tuple[Capture, Tensors]:
        backend = BackendWithWorkarounds(self._backend, partition) if partition and partition.applied else self._backend
        return self._attempt.build(backend, self._entry)

    def _as_met_here(self, fault: Fault, node: fx.Node) -> Fault:
        """Give a fault this graph's operands and module path. It may have been found in another stage or model."""
        return replace(fault, operands=operands_of(node), module=module_of(node, self._module.options.path))

    def _announce(self, trace: Trace) -> None:
        """Send the graph to the supervisor, which has it bisected if this process crashes or hangs in the build."""
        stage, record = self._attempt.specialization, self._entry.record
        has_sibling_built_it = stage.shared and stage.shared.has_program
        if self._engine.fallbacks.can_restart and not (self._has_announced or has_sibling_built_it):
            with contextlib.suppress(TypeError):  # the graph has an argument that JSON can't hold
                graph = storage.graph_to_json(trace.graph)
                names = record.stage, record.shape, self._device.name, self._backend.name, self._module.options.path
                self._engine.events.send(BuildStarted(*names, stage.must_be_exact, graph))
                self._has_announced = True

    def _end_announcement(self) -> None:
        if self._has_announced:
            self._has_announced = False
            self._engine.events.send(BuildEnded())

    def _trace(self) -> Trace | None:
        """Return None if there is no graph, or if cutting it could change its results."""
        with contextlib.suppress(*_UNTRACEABLE), graph_mode():
            trace = self._attempt.specialization.trace(self._attempt.eager.inputs)
            return None if reads_strides(trace.graph) else trace
        return None

    def _partition(self) -> Partition | None:
        if not self._known.faults or (trace := self._trace()) is None:
            return None
        shared, faults = self._attempt.specialization.shared, self._known.faults
        partitions, key = shared.partitions if shared else {}, (id(trace), self._backend.name, len(faults))
        if key not in partitions:
            with graph_mode():
                partitions[key] = Partition(trace, faults, self._device.torch_device)
        return partitions[key]

    def _note(self, faults: list[Fault]) -> None:
        record, fallbacks, name = self._entry.record, self._engine.fallbacks, self._backend.name
        for fault in faults:
            if fallbacks.strict or self._entry.is_first_mention(f"{name} {fault.pattern} {fault.workaround}"):
                destination = f"{name}, with {fault.operator} {fault.workaround}"
                fallback = fallback_entry(record.stage, record.shape, name, destination, fault.error, UNKNOWN)
                fallbacks.note(fault.added_to(fallback))

    def _bisect(self, error: Exception) -> BisectionResult | None:
        """Return None if the error isn't one that an operator could have caused, or if the search itself fails."""
        engine, attempt = self._engine, self._attempt
        if isinstance(error, _NOT_OF_AN_OPERATOR) or is_out_of_memory(error) or needs_new_process(error):
            return None
        if not (engine.bisection_budget and attempt.has_reached_backend and self._device.still_works()):
            return None
        if attempt.has_failed_eagerly:
            return None
        traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
        started = time.monotonic()
        try:
            if (trace := self._trace()) is None:
                return None
            key = digest(str(trace.graph), [node.meta.get("info") for node in trace.graph.nodes])
            if earlier := self._known.unsolved(key):
                return earlier
            if (seconds := engine.bisection_budget - engine.bisection_seconds) <= 0:
                return BisectionResult(Conclusion.OUT_OF_TIME)
            log.info("%s failed on %s; bisecting its graph", self._module.name, self._backend.name)
            inputs = attempt.check_inputs if isinstance(error, MismatchError) else None
            trials = Trials(attempt.specialization, self._backend, trace, seconds, engine.events.send, inputs)
            write = functools.partial(reproducer.write, self._device, self._backend.name)
            result = Search(trials, self._known.faults, self._module.options.path, write).run(self._fails_again)
        except Exception as failure:
            if needs_new_process(failure):
                raise
            log.debug("the bisection of %s failed", self._module.name, exc_info=failure)
            return None
        finally:
            engine.bisection_seconds += time.monotonic() - started
        log.debug("the bisection of %s took %d trials", self._module.name, result.trials)
        # A search that got only the end of the budget deserves another chance at the next start.
        was_cut_short = result.conclusion is Conclusion.OUT_OF_TIME and seconds < engine.bisection_budget / 2
        self._known.add(result, None if was_cut_short else key)
        return result

    def _fails_again(self) -> bool:
        partition = self._partition()
        try:
            self._build_with(partition)[0].close()
        except Exception as error:
            if needs_new_process(error) or is_out_of_memory(error):
                raise
            return True
        return False
