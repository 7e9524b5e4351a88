"""GraphRunner, the runtime's public class. It imports torch only after it has set the device's variables."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sdgraph._errors import InputError

from .policy import EAGER, CaptureConfig, check_capture_mode
from .targets import platforms

if TYPE_CHECKING:
    import torch

    from .dispatch import Wrapped
    from .engine import Engine


class GraphRunner:
    """Wraps modules and functions so that their calls replay captured graphs.

    `backend` is the first backend to try. With `strict`, a fallback raises CaptureError.
    At most `max_graphs` programs are kept; the least recently used one is dropped first.
    `capture` says what a call without a program does: wait for one ("blocking"), run eagerly while one is built
    ("background"), or run eagerly unless one is in the disk cache ("never").
    With `precision="mixed"`, a CPU multiplies float32 tensors in 16 bits.
    """

    def __init__(
        self,
        device: Any = "auto",
        backend: str = "auto",
        strict: bool = False,
        max_graphs: int = 32,
        capture: str = "blocking",
        precision: str = "full",
    ) -> None:
        platforms.check_backend_name(backend)
        check_capture_mode(capture)
        if precision not in ("full", "mixed"):
            raise InputError(f"unknown precision {precision!r}; choose full or mixed, or cast the module itself")
        if not isinstance(max_graphs, numbers.Real) or max_graphs < 1:
            raise InputError("max_graphs must be a number, and at least 1")
        platforms.prepare(str(device), use_graph=backend != EAGER, backend=backend)
        from .engine import Engine

        self._engine: Engine = Engine(str(device), backend, CaptureConfig(capture, strict), max_graphs, precision)

    @property
    def device(self) -> torch.device:
        """Where the wrapped modules belong."""
        return self._engine.device.weight_device

    @property
    def capture(self) -> str:
        """The capture mode. It can be changed, for example to "never" after a warm-up."""
        return self._engine.config.mode

    @capture.setter
    def capture(self, mode: str) -> None:
        check_capture_mode(mode)
        self._engine.configure(mode=mode)

    def wrap(self, module_or_function: Callable[..., Any], name: str | None = None) -> Wrapped:
        """Return a callable with the same arguments and result. Calls that need gradients run eagerly."""
        if not callable(module_or_function):
            raise InputError(f"wrap takes a module or a function, not a {type(module_or_function).__name__}")
        from .dispatch import Dispatcher, Wrapped

        name = name or getattr(module_or_function, "__name__", type(module_or_function).__name__)
        return Wrapped(Dispatcher(self._engine, module_or_function, str(name)))

    def refresh(self) -> None:
        """Read the weights again. Needed only after a write from outside this process, such as to a mapped file."""
        self._engine.refresh()

    def report(self) -> dict[str, Any]:
        """Return the device, one entry per stage and input shape, and every fallback, as JSON data."""
        return self._engine.report()


def engine_of(runner: GraphRunner) -> Engine:
    return runner._engine
