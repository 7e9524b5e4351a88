"""Turns tuning on for a GPU double, with a clock that the test sets."""

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import _disable_current_modes

from sdgraph.runtime.targets.gpu.kernels import launching
from sdgraph.runtime.targets.gpu.tuning import tuner


class _Calls(TorchFunctionMode):
    def __init__(self):
        super().__init__()
        self.seen = []

    def __torch_function__(self, func, types, args=(), kwargs=None):
        self.seen.append((func.__name__, args))
        return func(*args, **(kwargs or {}))


class Clock:
    """Work takes `cost(name, arguments)` seconds, by its first call. `launched` has the recorded kernels."""

    def __init__(self, card, monkeypatch, cost, triton=True):
        self.timed, self.launched = [], []
        real_launch = launching.launch

        def seconds(watch, work):
            assert card.tape is None, "timing inside a recording"
            with _Calls() as calls:
                work()
            self.timed.append(calls.seen[0][0])
            return cost(*calls.seen[0])

        def launch(kernel, *arguments, **constants):
            """As on a card, torch doesn't see the kernel, but a recording does."""
            with _disable_current_modes(), torch._C.DisableTorchFunction():
                if card.tape is None:
                    return real_launch(kernel, *arguments, **constants)
                self.launched.append(kernel.fn.__name__)
                return card.tape.launch(real_launch, (kernel, *arguments), constants, writes=True)

        monkeypatch.delenv("SDGRAPH_TUNE")
        monkeypatch.setattr(tuner.Stopwatch, "seconds", seconds)
        monkeypatch.setattr(launching, "launch", launch)
        monkeypatch.setattr(tuner, "BUDGET_SECONDS", 1e4)
        if not triton:
            monkeypatch.setattr(tuner, "triton_version", lambda: None)


def favouring(*names):
    return lambda name, arguments: 1e-6 if name in names else 1e-4


OURS = ("split_group_norm", "geglu", "add_layer_norm", "conv_sums", "pointwise_conv")
