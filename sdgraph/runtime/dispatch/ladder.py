"""Runs a slot on its best working rung. Every failure is diagnosed, logged once, and recorded."""

from __future__ import annotations

import contextlib
import gc
import logging
import traceback
from collections.abc import Callable, Iterator
from typing import Any

from sdgraph._errors import CaptureError, DeviceLostError, RestartNeeded
from sdgraph.diagnosis.matcher import Cause, diagnose_error, is_out_of_memory, needs_new_process
from sdgraph.reporting.report import describe_fallback, fallback_entry, summarise
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.program import Backend
from sdgraph.runtime.core.stage import Tensors
from sdgraph.runtime.core.verify import ImpureStageError, MissedWriteError
from sdgraph.runtime.graph.structure import OpaqueValueError
from sdgraph.runtime.targets.backend_names import EAGER, HOST, make_backend

from .check import Check
from .eager_call import EagerCall
from .entry import Slot

log = logging.getLogger("sdgraph")

Observer = Callable[[dict[str, Any]], None]

_UNCAPTURABLE = Cause(
    "unknown",
    "Only a pure function of tensors, plain values and containers of them can be replayed.",
    "Call .eval(), pass noise in as a tensor, and return new tensors; or leave this call eager.",
)
_MISSED_WRITE = Cause(
    "unknown",
    "The weights were edited, and the captured graph went on reading the old ones.",
    "Edit weights in place under torch.no_grad(), and not through .data.",
)
_MOST_FALLBACKS_KEPT = 1000


class Ladder:
    def __init__(self, strict: bool, make_room: Callable[[], None]) -> None:
        self.strict, self._make_room = strict, make_room
        self.fallbacks: list[dict[str, str]] = []
        self.observer: Observer | None = None  # set in a supervised worker
        self.is_retry = False  # whether that worker replaces one that failed
        self._backends: dict[tuple[str, str], Backend] = {}

    def run(self, slot: Slot, inputs: Tensors) -> Any:
        first = EagerCall(slot.stage, inputs)
        check = Check(slot.stage, first)
        while True:
            phase = "capture" if slot.program is None and not slot.is_eager else "replay"
            try:
                if slot.needs_recheck:
                    with self._capturing(slot):
                        slot.recheck()
                    continue
                if slot.program is not None:
                    return slot.replay(inputs)
                if not slot.is_eager:
                    return self._capture(slot, first, check)
                if first.results:  # running it again would repeat its side effects
                    slot.record.eager_calls += 1
                    on_host = slot.stage.device.weights_on_host
                    return slot.returned_to(inputs, first.results[0]) if on_host else first.results[0]
                return slot.run_eagerly(inputs)
            except MissedWriteError as error:  # it is built again on the same rung
                move = (slot.record.stage, slot.record.shape, slot.rungs[0], "a new capture")
                self.note(fallback_entry(*move, summarise(error), _MISSED_WRITE), error)
            except Exception as error:
                slot.close()
                # The caller can split its batch, which beats moving to the CPU.
                if len(slot.rungs) == 1 or (slot.rungs[1] == HOST and is_out_of_memory(error)):
                    raise
                if phase == "capture" and (own := _the_modules_own_error(error, slot, first)):
                    raise own from own.__cause__
                self._step_down(slot, error, phase)

    def note(self, entry: dict[str, str], error: BaseException | None = None) -> None:
        """Record a fallback or rescue that is about to happen; in strict mode, raise instead."""
        if self.strict:
            raise CaptureError(describe_fallback(entry, strict=True)) from error
        self.fallbacks = [*self.fallbacks[-_MOST_FALLBACKS_KEPT:], entry]
        log.warning("%s", describe_fallback(entry))
        self._tell(event="fallback", entry=entry)

    def note_uncapturable(self, stage: str, rungs: list[str], error: Exception) -> None:
        self.note(fallback_entry(stage, "", rungs[0], EAGER, summarise(error), _UNCAPTURABLE), error)

    @contextlib.contextmanager
    def _capturing(self, slot: Slot) -> Iterator[None]:
        """A supervisor allows more time for this, and knows what to blame."""
        record = slot.record
        self._tell(event="capture", stage=record.stage, shape=record.shape, backend=slot.rungs[0], below=slot.rungs[1])
        try:
            yield
        finally:
            self._tell(event="captured")

    def _capture(self, slot: Slot, first: EagerCall, check: Check) -> Any:
        device, record, name = slot.stage.device, slot.record, slot.rungs[0]
        if (device.name, name) not in self._backends:
            self._backends[device.name, name] = make_backend(name, device)
        with self._capturing(slot):
            result = slot.capture(self._backends[device.name, name], first, check)
        log.debug("%s [%s] is ready on %s after %.1f s", record.stage, record.shape, name, record.capture_seconds)
        if record.check == "unchecked":
            log.warning("%s [%s] is unchecked: there is no memory to run it eagerly", record.stage, record.shape)
        return result

    def _step_down(self, slot: Slot, error: Exception, phase: str) -> None:
        device, record, rungs = slot.stage.device, slot.record, slot.rungs[1:]
        log.debug("%s failed on %s", record.stage, slot.rungs[0], exc_info=error)
        cause = diagnose_error(error, phase=phase, device=device.kind)
        if isinstance(error, (ImpureStageError, OpaqueValueError)):
            cause, rungs = _UNCAPTURABLE, [rung for rung in rungs if rung in (EAGER, HOST)]
        traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
        if is_out_of_memory(error):
            self._make_room()
            gc.collect()
            device.release_memory()
        elif needs_new_process(error) or not _still_works(device):
            # The card worked when it was opened, so one new process is a better bet than the CPU.
            may_recover = needs_new_process(error) or not (self.is_retry or device.restart_variables)
            if HOST not in rungs or (self.observer and may_recover):
                message = f"{device.name} stopped working in {record.stage} on {slot.rungs[0]}: {summarise(error)}"
                raise DeviceLostError(f"{message}. Only a new process cures this.") from error
            rungs = [HOST]
        restart = device.restart_variables if self.observer and rungs[0] == HOST else None
        destination = "a new process" if restart else rungs[0]
        self.note(
            fallback_entry(record.stage, record.shape, slot.rungs[0], destination, summarise(error), cause), error
        )
        if restart:
            raise RestartNeeded(summarise(error), restart) from error
        slot.rungs[:] = rungs  # in place: the runner remembers this list after the slot is evicted
        record.backend = rungs[0]

    def _tell(self, **event: Any) -> None:
        if self.observer:
            self.observer(event)


def _the_modules_own_error(error: Exception, slot: Slot, first: EagerCall) -> Exception | None:
    """What the untouched module raises on this call, if anything: no lower rung would do better."""
    device = slot.stage.device
    if is_out_of_memory(error) or needs_new_process(error) or not (slot.rungs[-1] == EAGER or device.weights_on_host):
        return None  # on Gaudi, eager goes through the same compiler and proves nothing
    if first.failure is None:
        with contextlib.suppress(Exception):
            first.expected()
    if first.failure is None or is_out_of_memory(first.failure) or not _still_works(device):
        return None
    return first.failure


def _still_works(device: Device) -> bool:
    for _ in range(2):  # a lazy device may raise the same error once more
        try:
            device.probe()
        except Exception as error:
            log.debug("%s failed its probe: %s", device.name, error)
        else:
            return True
    return False
