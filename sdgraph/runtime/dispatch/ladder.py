"""What follows a failure: it is diagnosed, logged once and recorded, and the entry moves to a lower rung."""

from __future__ import annotations

import contextlib
import gc
import logging
import traceback
from collections.abc import Callable, Iterator

from sdgraph._errors import CaptureError, DeviceLostError, RestartNeeded
from sdgraph.diagnosis.advice import for_library
from sdgraph.diagnosis.matcher import cause_of, diagnose_error, is_out_of_memory, needs_new_process
from sdgraph.reporting.events import CaptureEnded, CaptureStarted, Events, FellBack
from sdgraph.reporting.report import describe_fallback, fallback_entry, summarise
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.core.program import Backend
from sdgraph.runtime.core.verify import MismatchError, TooCoarseError
from sdgraph.runtime.graph.tracing import TraceError
from sdgraph.runtime.rungs import EAGER, HOST
from sdgraph.runtime.targets.selection import make_backend

from .eager_call import EagerCall
from .entry import Entry

log = logging.getLogger("sdgraph")

_MOST_FALLBACKS_KEPT = 1000


class Ladder:
    def __init__(self, strict: bool, events: Events, make_room: Callable[[], None]) -> None:
        self.strict, self.events, self._make_room = strict, events, make_room
        self.fallbacks: list[dict[str, str]] = []
        self.can_restart = False  # a supervisor would start a new process
        self.is_retry = False  # this process replaces one that failed
        self.has_flags = False  # the user is at the command line
        self._backends: dict[tuple[str, str], Backend] = {}

    def backend(self, name: str, device: Device) -> Backend:
        if (device.name, name) not in self._backends:
            self._backends[device.name, name] = make_backend(name, device)
        return self._backends[device.name, name]

    @contextlib.contextmanager
    def capturing(self, entry: Entry) -> Iterator[None]:
        """A supervisor allows more time for this, and knows what to blame."""
        self.events.send(CaptureStarted(entry.record.stage, entry.record.shape, *entry.rungs[:2]))
        try:
            yield
        finally:
            self.events.send(CaptureEnded())

    def note(self, fallback: dict[str, str], error: BaseException | None = None) -> None:
        """Record a fallback or rescue that is about to happen; in strict mode, raise instead."""
        if not self.has_flags:
            fallback = fallback | {part: for_library(fallback[part]) for part in ("cause", "fix")}
        if self.strict:
            text = describe_fallback(fallback, strict=True)
            raise CaptureError(text if self.has_flags else for_library(text)) from error
        self.fallbacks = [*self.fallbacks[-_MOST_FALLBACKS_KEPT:], fallback]
        log.warning("%s", describe_fallback(fallback))
        self.events.send(FellBack(fallback))

    def note_uncapturable(self, entry: Entry, rungs: list[str], error: Exception) -> None:
        """It is said once, whatever the shape, until the stage is replayed again."""
        if self.strict or entry.is_news(type(error).__name__):
            cause = diagnose_error(summarise(error), phase="capture", device=entry.record.device)
            move = (entry.record.stage, "", rungs[0], entry.eager_rungs[0])
            self.note(fallback_entry(*move, summarise(error), cause), error)

    def note_missed_write(self, entry: Entry, error: Exception) -> None:
        move = (entry.record.stage, entry.record.shape, entry.rungs[0], "a new capture")
        self.note(fallback_entry(*move, summarise(error), cause_of("missed_write")), error)

    def step_down(
        self,
        entry: Entry,
        rungs: list[str],
        device: Device,
        error: Exception,
        phase: str,
        eager: Callable[[], EagerCall],
    ) -> None:
        """The first of `rungs` has failed. Move to the next that can help, or raise."""
        record, (failed, *rungs) = entry.record, rungs
        if isinstance(error, (CaptureError, DeviceLostError, RestartNeeded)):
            raise error
        if isinstance(error, TooCoarseError):
            move = (record.stage, record.shape, f"{failed} in {error.arithmetic}", failed)
            self.note(fallback_entry(*move, summarise(error), cause_of("result_mismatch")), error)
            entry.is_exact = True
            return
        # On Gaudi, eager goes through the same compiler and proves nothing.
        if (rungs[-1] == EAGER or device.weights_on_host) and (own := _the_modules_own_error(error, device, eager)):
            raise own from own.__cause__
        entry.close()
        if rungs[0] == HOST and is_out_of_memory(error):
            raise error  # the caller can split its batch, which beats moving to the CPU
        log.debug("%s failed on %s", record.stage, failed, exc_info=error)
        cause = diagnose_error(error, phase=phase, device=device.kind)
        traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
        if is_out_of_memory(error):
            self._make_room()
            gc.collect()
            device.release_memory()
        elif needs_new_process(error) or not _still_works(device):
            # The card worked when it was opened, so one new process is a better bet than the CPU.
            may_recover = needs_new_process(error) or not (self.is_retry or device.restart_variables)
            if HOST not in rungs or (self.can_restart and may_recover):
                message = f"{device.name} stopped working in {record.stage} on {failed}: {summarise(error)}"
                raise DeviceLostError(f"{message}. Only a new process cures this.") from error
            rungs, entry.former_rungs = [HOST], None
        restart = device.restart_variables if self.can_restart and rungs[0] == HOST else None
        destination = "a new process" if restart else rungs[0]
        fallback = fallback_entry(record.stage, record.shape, failed, destination, summarise(error), cause)
        if self.strict or restart or entry.is_news(str(fallback)) or not entry.pause.attempts:
            self.note(fallback, error)
        if restart:
            raise RestartNeeded(summarise(error), restart) from error
        if isinstance(error, (TraceError, MismatchError)):
            entry.former_rungs = entry.former_rungs or entry.rungs
        elif entry.former_rungs:
            entry.former_rungs = [rung for rung in entry.former_rungs if rung != failed]
        entry.rungs, record.backend = rungs, rungs[0]


def _the_modules_own_error(error: Exception, device: Device, eager: Callable[[], EagerCall]) -> Exception | None:
    """What the untouched module raises on this call, if anything: no lower rung would do better."""
    if is_out_of_memory(error) or needs_new_process(error):
        return None
    call = eager()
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
