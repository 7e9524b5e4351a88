"""What follows a failure: it is diagnosed, logged once and recorded, and the cache entry moves to its next backend."""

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

from .cache import GraphEntry
from .check import EagerRun, MismatchError, TooCoarseError
from .device import Device
from .policy import EAGER, HOST
from .trace.tracing import TraceError

log = logging.getLogger("sdgraph")

_LONGEST_HISTORY = 1000


class FallbackHandler:
    def __init__(self, strict: bool, events: Events, free_memory: Callable[[], None]) -> None:
        self.strict, self._events, self._free_memory = strict, events, free_memory
        self.history: list[dict[str, str]] = []  # the report's `fallbacks`
        self.can_restart = False  # a supervisor would start a new process
        self.is_retry = False  # this process replaces one that failed
        self.has_flags = False  # the user is at the command line, so fixes name flags and not keyword arguments

    @contextlib.contextmanager
    def capturing(self, entry: GraphEntry) -> Iterator[None]:
        """Tell the supervisor that a capture is running. It then allows more time, and knows what caused a crash."""
        self._events.send(CaptureStarted(entry.record.stage, entry.record.shape, *entry.backends[:2]))
        try:
            yield
        finally:
            self._events.send(CaptureEnded())

    def note(self, fallback: dict[str, str], error: BaseException | None = None) -> None:
        """Record and log a fallback that is about to happen. In strict mode, raise CaptureError instead."""
        if not self.has_flags:
            fallback = fallback | {part: for_library(fallback[part]) for part in ("cause", "fix")}
        if self.strict:
            text = describe_fallback(fallback, strict=True)
            raise CaptureError(text if self.has_flags else for_library(text)) from error
        self.history = [*self.history[-_LONGEST_HISTORY:], fallback]
        log.warning("%s", describe_fallback(fallback))
        self._events.send(FellBack(fallback))

    def note_uncapturable(self, entry: GraphEntry, backend: str, error: Exception, block: str = "") -> None:
        """For a side effect or an opaque value. It is logged once for the module, and again only after a replay."""
        if self.strict or entry.is_first_mention(str(error) if block else type(error).__name__):
            cause = diagnose_error(summarise(error), phase="capture", device=entry.record.device)
            move = (entry.record.stage, block, backend, entry.eager_backends[0])
            self.note(fallback_entry(*move, summarise(error), cause), error)

    def note_missed_write(self, entry: GraphEntry, error: Exception) -> None:
        move = (entry.record.stage, entry.record.shape, entry.backends[0], "a new capture")
        self.note(fallback_entry(*move, summarise(error), cause_of("missed_write")), error)

    def fall_back(
        self,
        entry: GraphEntry,
        backends: list[str],
        device: Device,
        error: Exception,
        phase: str,
        eager: Callable[[], EagerRun],
    ) -> None:
        """The first of `backends` has raised `error`. Move the entry to the next backend that can help, or raise."""
        record, (failed, *rest) = entry.record, backends
        bisection, entry.bisection = entry.bisection, None
        if isinstance(error, (CaptureError, DeviceLostError, RestartNeeded)):
            raise error
        if isinstance(error, TooCoarseError):  # stay on this backend, with exact products
            move = (record.stage, record.shape, f"{failed} in {error.arithmetic}", failed)
            if self.strict or not entry.shared or entry.is_first_mention("too coarse"):
                self.note(fallback_entry(*move, summarise(error), cause_of("too_coarse")), error)
            entry.must_be_exact = True
            return
        # On Gaudi, eager goes through the same compiler, so its error wouldn't show that the module is at fault.
        if (rest[-1] == EAGER or device.placement.weights_on_host) and (own := _error_in_eager(error, device, eager)):
            raise own from own.__cause__
        entry.close()
        if rest[0] == HOST and is_out_of_memory(error):
            raise error  # the pipeline can split its batch, which is better than moving to the CPU
        log.debug("%s failed on %s", record.stage, failed, exc_info=error)
        cause = diagnose_error(error, phase=phase, device=device.kind)
        traceback.clear_frames(error.__traceback__)  # they hold the failed attempt's tensors
        if is_out_of_memory(error):
            self._free_memory()
            gc.collect()
            device.release_memory()
        elif needs_new_process(error) or not device.still_works():
            # The card worked when it was opened, so one new process is more promising than the CPU.
            may_recover = needs_new_process(error) or not (self.is_retry or device.restart_variables)
            if HOST not in rest or (self.can_restart and may_recover):
                message = f"{device.name} stopped working in {record.stage} on {failed}: {summarise(error)}"
                raise DeviceLostError(f"{message}. Only a new process cures this.") from error
            rest, entry.backends_before_failure = [HOST], None
        restart = device.restart_variables if self.can_restart and rest[0] == HOST else None
        destination = "a new process" if restart else rest[0]
        fallback = fallback_entry(record.stage, record.shape, failed, destination, summarise(error), cause)
        fallback = bisection.added_to(fallback) if bisection else fallback
        is_repeated = not entry.is_first_mention(str(fallback)) and (entry.backoff.attempts or entry.shared)
        if self.strict or restart or not is_repeated:
            self.note(fallback, error)
        if restart:
            raise RestartNeeded(summarise(error), restart) from error
        if isinstance(error, (TraceError, MismatchError)):  # a change of the module may cure these
            entry.backends_before_failure = entry.backends_before_failure or entry.backends
        elif entry.backends_before_failure:
            entry.backends_before_failure = [name for name in entry.backends_before_failure if name != failed]
        if entry.shared and not is_out_of_memory(error):
            entry.shared.failed_backends.add(failed)
        entry.backends, record.backend, record.captured_share = rest, rest[0], 0.0


def _error_in_eager(error: Exception, device: Device, eager: Callable[[], EagerRun]) -> Exception | None:
    """Return what the unwrapped module raises on this call, if anything. No other backend would do better then."""
    if is_out_of_memory(error) or needs_new_process(error):
        return None
    if (run := eager()).failure is None:
        with contextlib.suppress(Exception):
            run.expected()
    return None if run.failure is None or is_out_of_memory(run.failure) or not device.still_works() else run.failure
