"""The names of rungs that every device knows; and when the higher ones are built."""

from sdgraph._errors import InputError

EAGER = "eager"  # the untouched module, on the device
HOST = "cpu"  # the untouched module, on the CPU in place of the device
AUTOTUNE = "max-autotune"  # after `compile:`, Inductor at its most patient

_CAPTURE_MODES = ("blocking", "background", "never")


def check_capture_mode(mode: object) -> None:
    if mode not in _CAPTURE_MODES:
        raise InputError(f"unknown capture mode {mode!r}; choose from {', '.join(_CAPTURE_MODES)}")
