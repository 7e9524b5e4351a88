"""What follows a failure: it is diagnosed, logged once and recorded, and the entry moves to a lower rung."""

from __future__ import annotations

import contextlib
import gc
import logging
import traceback
from collections.abc import Callable, Iterator

from sdgraph._errors import CaptureError, DeviceLostError, RestartNeeded
from sdgraph.diagnosis.matcher import Cause, diagnose_error, is_out_of_memory, needs_new_process
from sdgraph.reporting.events import CaptureEnded, CaptureStarted, Events, FellBack
from sdgraph.reporting.report import describe_fallback, fallback_entry, summarise
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.program import Backend
from sdgraph.runtime.core.verify import ImpureStageError
from sdgraph.runtime.graph.structure import OpaqueValueError
from sdgraph.runtime.rungs import EAGER, HOST
from sdgraph.runtime.targets.selection import make_backend

from .eager_call import EagerCall
from .entry import Entry

log = logging.getLogger("sdgraph")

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
    def __init__(self, strict: bool, events: Events, make_room: Callable[[], None]) -> None:
        self.strict, self._events, self._make_room = strict, events, make_room
        self.fallbacks: list[dict[str, str]] = []
        self.can_restart = False  # a supervisor would start a new process
        self.is_retry = False  # this process replaces one that failed
        self._backends: dict[tuple[str, str], Backend] = {}

    def backend(self, entry: Entry) -> Backend:
        device, name = entry.stage.device, entry.rungs[0]
        if (device.name, name) not in self._backends:
            self._backends[device.name, name] = make_backend(name, device)
        return self._backends[device.name, name]

    @contextlib.contextmanager
    def capturing(self, entry: Entry) -> Iterator[None]:
        """A supervisor allows more time for this, and knows what to blame."""
        self._events.send(CaptureStarted(entry.record.stage, entry.record.shape, *entry.rungs[:2]))
        try:
            yield
        finally:
            self._events.send(CaptureEnded())

    def note(self, fallback: dict[str, str], error: BaseException | None = None) -> None:
        """Record a fallback or rescue that is about to happen; in strict mode, raise instead."""
        if self.strict:
            raise CaptureError(describe_fallback(fallback, strict=True)) from error
        self.fallbacks = [*self.fallbacks[-_MOST_FALLBACKS_KEPT:], fallback]
        log.warning("%s", describe_fallback(fallback))
        self._events.send(FellBack(fallback))

    def note_uncapturable(self, stage: str, rungs: list[str], error: Exception) -> None:
        self.note(fallback_entry(stage, "", rungs[0], EAGER, summarise(error), _UNCAPTURABLE), error)

    def note_missed_write(self, entry: Entry, error: Exception) -> None:
        move = (entry.record.stage, entry.record.shape, entry.rungs[0], "a new capture")
        self.note(fallback_entry(*move, summarise(error), _MISSED_WRITE), error)

    def step_down(self, entry: Entry, call: EagerCall, error: Exception, phase: str) -> None:
        """Move to the next rung that can help, or raise."""
        device, record, rungs = entry.stage.device, entry.record, entry.rungs[1:]
        entry.close()
        # The caller can split its batch, which beats moving to the CPU.
        if not rungs or (rungs[0] == HOST and is_out_of_memory(error)):
            raise error
        if phase == "capture" and (own := _the_modules_own_error(error, entry, call)):
            raise own from own.__cause__
        log.debug("%s failed on %s", record.stage, entry.rungs[0], exc_info=error)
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
            if HOST not in rungs or (self.can_restart and may_recover):
                message = f"{device.name} stopped working in {record.stage} on {entry.rungs[0]}: {summarise(error)}"
                raise DeviceLostError(f"{message}. Only a new process cures this.") from error
            rungs = [HOST]
        restart = device.restart_variables if self.can_restart and rungs[0] == HOST else None
        destination = "a new process" if restart else rungs[0]
        self.note(
            fallback_entry(record.stage, record.shape, entry.rungs[0], destination, summarise(error), cause), error
        )
        if restart:
            raise RestartNeeded(summarise(error), restart) from error
        entry.rungs[:] = rungs  # in place: the runner remembers this list after the entry is evicted
        record.backend = rungs[0]


def _the_modules_own_error(error: Exception, entry: Entry, call: EagerCall) -> Exception | None:
    """What the untouched module raises on this call, if anything: no lower rung would do better."""
    device = entry.stage.device
    if is_out_of_memory(error) or needs_new_process(error) or not (entry.rungs[-1] == EAGER or device.weights_on_host):
        return None  # on Gaudi, eager goes through the same compiler and proves nothing
    if call.failure is None:
        with contextlib.suppress(Exception):
            call.expected()
    if call.failure is None or is_out_of_memory(call.failure) or not _still_works(device):
        return None
    return call.failure


def _still_works(device: Device) -> bool:
    for _ in range(2):  # a lazy device may raise the same error once more
        try:
            device.probe()
        except Exception as error:
            log.debug("%s failed its probe: %s", device.name, error)
        else:
            return True
    return False
