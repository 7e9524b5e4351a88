"""When a capture is worth trying. This module doesn't import torch."""

from collections import deque
from dataclasses import dataclass

from sdgraph._errors import InputError

EAGER = "eager"  # the backend that runs the unwrapped module on the device
HOST = "cpu"  # the backend that runs the unwrapped module on the CPU, in place of the device
AUTOTUNE = "max-autotune"  # as in `compile:max-autotune`

_CAPTURE_MODES = ("blocking", "background", "never")
_ATTEMPTS_BEFORE_BACKOFF, _LONGEST_BACKOFF = 3, 4096  # the second is in calls
_STEADY_CALLS = 2
_RECENT_CAPTURES, _RECENT_CALLS = 6, 400
_PAYS_OFF_AT = 4  # a capture has paid off once its replays have run for this many times as long as it took to build
_CAPTURED_ANYWAY_AT = 20  # a throttled shape is captured once it has run eagerly for this many times a capture's cost


def check_capture_mode(mode: object) -> None:
    if mode not in _CAPTURE_MODES:
        raise InputError(f"unknown capture mode {mode!r}; choose from {', '.join(_CAPTURE_MODES)}")


@dataclass(frozen=True)
class CaptureConfig:
    mode: str = "blocking"
    strict: bool = False  # a fallback raises CaptureError
    always_throttles: bool = False  # without this, RecaptureThrottle applies only in the "background" mode

    @property
    def throttles(self) -> bool:
        return (self.always_throttles or self.mode == "background") and not self.strict


class Backoff:
    """Spaces out the attempts to capture a call that has side effects. Changing the module ends the wait.

    `module_id` is any number that changes when the module's structure does.
    """

    def __init__(self) -> None:
        self.attempts = self.calls_left = 0
        self._mode = ""  # the capture mode of the last attempt; in another mode, a new attempt may succeed
        self._module_id: int | None = None  # as the last eager call left it
        self._steady_calls = 0  # calls in a row before which the caller didn't change the module

    def note_failure(self, mode: str, is_lasting: bool = False) -> None:
        self.attempts, self._mode, self._steady_calls, self._module_id = self.attempts + 1, mode, 0, None
        self.attempts = max(self.attempts, _LONGEST_BACKOFF.bit_length() * is_lasting)
        self.calls_left = 0 if self.attempts < _ATTEMPTS_BEFORE_BACKOFF else min(2**self.attempts, _LONGEST_BACKOFF)

    def is_waiting(self, mode: str, module_id: int | None) -> bool:
        # A caller who changes the module before every call would otherwise cause an attempt for each.
        was_changed = self._module_id not in (None, module_id) and self._steady_calls > _STEADY_CALLS
        return self.calls_left > 0 and mode == self._mode and not was_changed

    def note_eager_call(self, module_id_before: int, module_id_after: int) -> None:
        self._steady_calls = self._steady_calls + 1 if self._module_id in (None, module_id_before) else 0
        self.calls_left, self._module_id = self.calls_left - 1, module_id_after


@dataclass(eq=False)
class CaptureStats:
    build_seconds: float = 0.0
    run_seconds: float = 0.0
    replays: int = 0

    @property
    def has_paid_off(self) -> bool:
        return self.replays * self.run_seconds >= _PAYS_OFF_AT * self.build_seconds


class RecaptureThrottle:
    """Stops capturing a module's new shapes when none of its latest captures has paid off, as with unpadded prompts.

    A shape is still captured if it is frequent, or if running it eagerly has become costly.
    """

    def __init__(self) -> None:
        self.captures: deque[CaptureStats] = deque(maxlen=_RECENT_CAPTURES)
        self.refused: deque[int] = deque(maxlen=_RECENT_CALLS)  # for each refused call, the id of its cache entry

    def refuses(self, entry_id: int, eager_seconds: float) -> bool:
        if len(self.captures) < _RECENT_CAPTURES or any(stats.has_paid_off for stats in self.captures):
            return False
        return not self.is_frequent(entry_id) and eager_seconds < _CAPTURED_ANYWAY_AT * self.captures[-1].build_seconds

    def is_frequent(self, entry_id: int) -> bool:
        return self.refused.count(entry_id) + 1 >= _RECENT_CALLS // 3
