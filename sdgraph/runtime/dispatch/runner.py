"""GraphRunner, the public face of a dispatcher. torch is imported only once the device's variables are set."""

from __future__ import annotations

import numbers
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sdgraph._errors import InputError
from sdgraph.runtime.rungs import EAGER, check_capture_mode
from sdgraph.runtime.targets import platforms

if TYPE_CHECKING:
    import torch

    from .dispatcher import Dispatcher
    from .stage_runner import StageRunner


class GraphRunner:
    """Wraps modules and functions so that their calls replay captured graphs.

    `backend` is the top rung of the device's ladder. With `strict`, a fallback raises CaptureError.
    At most `max_graphs` programs are kept; the one unused for longest goes first.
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
        from .dispatcher import Dispatcher

        self._dispatcher: Dispatcher = Dispatcher(str(device), backend, strict, max_graphs, capture, precision)

    @property
    def device(self) -> torch.device:
        """Where the wrapped modules belong."""
        return self._dispatcher.device.home

    @property
    def capture(self) -> str:
        """It may be set, as to "never" after a warm-up."""
        return self._dispatcher.policy.capture

    @capture.setter
    def capture(self, mode: str) -> None:
        check_capture_mode(mode)
        self._dispatcher.policy.capture = mode

    def wrap(self, module_or_function: Callable[..., Any], name: str | None = None) -> Wrapped:
        """Return a callable with the same arguments and result. Calls that need gradients run eagerly."""
        if not callable(module_or_function):
            raise InputError(f"wrap takes a module or a function, not a {type(module_or_function).__name__}")
        name = name or getattr(module_or_function, "__name__", type(module_or_function).__name__)
        return Wrapped(self._dispatcher.wrap(module_or_function, str(name)))

    def refresh(self) -> None:
        """Read the weights again. Needed only after a write from outside this process, such as to a mapped file."""
        self._dispatcher.refresh()

    def report(self) -> dict[str, Any]:
        """Return the device, one entry per stage and input shape, and every fallback, as JSON data."""
        return self._dispatcher.report()


def dispatcher_of(runner: GraphRunner) -> Dispatcher:
    return runner._dispatcher


class Wrapped:
    """What `wrap` returns. Reading, setting or deleting an attribute reaches the module itself."""

    _stage: StageRunner

    def __init__(self, stage: StageRunner) -> None:
        vars(self)["_stage"] = stage

    @property
    def sdgraph_target(self) -> Callable[..., Any]:
        return self._stage.source.target

    def __getattr__(self, name: str) -> Any:
        if name == "_stage" or name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.sdgraph_target, name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.sdgraph_target, name, value)

    def __delattr__(self, name: str) -> None:
        delattr(self.sdgraph_target, name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._stage(*args, **kwargs)
