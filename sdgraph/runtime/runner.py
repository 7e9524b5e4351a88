"""GraphRunner, the runtime's public class. It imports torch only after it has set the device's variables."""

from __future__ import annotations

import numbers
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from sdgraph._errors import InputError

from .policy import EAGER, CaptureConfig, check_capture_mode
from .targets import platforms

if TYPE_CHECKING:
    import torch

    from .engine import Engine
    from .wrapped import Wrapped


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

    @property
    def max_packed_bytes(self) -> int | None:
        """A limit on the report's `packed_bytes`, or None. Lowering it below what is held frees the graphs."""
        return self._engine.prepack_limit

    @max_packed_bytes.setter
    def max_packed_bytes(self, nbytes: int | None) -> None:
        if nbytes is not None and (not isinstance(nbytes, int) or nbytes < 0):
            raise InputError("max_packed_bytes must be None, or a whole number that isn't negative")
        if nbytes != self._engine.prepack_limit:
            self._engine.limit_prepacking(nbytes)

    def wrap(
        self,
        module_or_function: Callable[..., Any],
        name: str | None = None,
        *,
        blocks_of: torch.nn.Module | None = None,
        before_block: Callable[[], object] | None = None,
    ) -> Wrapped:
        """Return a callable with the same arguments and result; for a module, an nn.Module that can take its place.

        With `blocks_of`, the function always runs as Python, and the layers of that module are captured while it does.
        `before_block` is called before each captured layer runs, and may raise to cancel the call.
        """
        from torch import nn

        from .dispatch import Dispatcher
        from .module import WrapOptions
        from .wrapped import Wrapped, WrappedAsModule

        if not callable(module_or_function):
            raise InputError(f"wrap takes a module or a function, not a {type(module_or_function).__name__}")
        if not (blocks_of is None or isinstance(blocks_of, nn.Module)):
            raise InputError(f"blocks_of must be a module, not a {type(blocks_of).__name__}")
        name = name or getattr(module_or_function, "__name__", type(module_or_function).__name__)
        options = WrapOptions(blocks_of=blocks_of, before_block=before_block)
        kind = WrappedAsModule if isinstance(module_or_function, nn.Module) else Wrapped
        return kind(Dispatcher(self._engine, module_or_function, str(name), options))

    def release(self) -> None:
        """Free the graphs and the prepacked weights, and let go of every weight. Later calls need no new trace."""
        self._engine.release()

    def refresh(self) -> None:
        """Read the weights again. Needed only after a write from outside this process, such as to a mapped file."""
        self._engine.refresh()

    def report(self) -> dict[str, Any]:
        """Return the device, one entry per stage and input shape, and every fallback, as JSON data."""
        return self._engine.report()


def trust(*packages: str) -> None:
    """Treat these imported packages as library code, so that their graphs and checks go to the disk cache.

    Call it before wrapping their modules. It holds for the whole process.
    """
    from .guards import libraries

    for package in packages:
        if not isinstance(package, str) or "." in package or package not in sys.modules:
            raise InputError(f"trust takes the names of top-level packages that are imported, not {package!r:.80}")
    for package in packages:
        libraries.trust(package)


def engine_of(runner: GraphRunner) -> Engine:
    return runner._engine
