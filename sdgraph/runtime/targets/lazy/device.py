"""PyTorch's own lazy-tensor device: a real lazy-mode device that computes on the CPU."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence

import torch
import torch._lazy
import torch._lazy.ts_backend
from torch import Tensor

from sdgraph._errors import InputError
from sdgraph.runtime.core.device import Device
from sdgraph.runtime.graph.plan import Pass
from sdgraph.runtime.rungs import HOST

from .lazy_operators import lazy_operators

_lazy_core_users: list[str] = []


def claim_lazy_core(user: str) -> None:
    """torch's lazy-tensor core serves one backend per process, and a second would crash it."""
    if _lazy_core_users not in ([], [user]):
        raise InputError(f"device {user} can't share a process with device {_lazy_core_users[0]}")
    _lazy_core_users[:] = [user]


class Lazy(Device):
    kind = "lazy"
    rungs = ("lazy", HOST)
    default_dtype = torch.float32
    half_dtype = torch.bfloat16
    traces_on_host = weights_on_host = True
    has_addresses = False

    def __init__(self, index: int | None = None) -> None:
        super().__init__(index)
        claim_lazy_core(self.kind)
        with contextlib.suppress(ImportError):  # diffusers will import it, and whoever registers last has the core
            import torch_xla  # noqa: F401
        with contextlib.suppress(RuntimeError):  # a second call raises, and the user may have made the first
            torch._lazy.ts_backend.init()

    def passes(self, for_compiler: bool) -> list[Pass]:
        return [lazy_operators]

    def flush(self) -> None:
        torch._lazy.mark_step()

    def launch(self, results: Sequence[Tensor]) -> None:
        # mark_step would add each input to the graph's outputs on its first use, and so compile another graph.
        torch._C._lazy._sync_multi(list(results), [], wait=False, sync_ltc_data=True)

    def synchronize(self) -> None:
        try:
            self.flush()
            torch._lazy.wait_device_ops()
        except RuntimeError:
            # The device raises each error twice; the second would hit the next, valid computation.
            with contextlib.suppress(RuntimeError):
                torch._lazy.wait_device_ops()
            raise
