"""habana_frameworks.torch, in lazy or eager mode."""

import importlib.machinery
import importlib.util
import os
import sys
import types
import weakref

import torch
from torch import Tensor

from . import simulated
from .card import Card, Tape, place_tensors

STATUS_26 = "Graph compile failed. synStatus=synStatus 26 [Generice failure]. "
INTELS_TORCH = "2.11.0+hpu.1.24.1"
_MOST_DIMENSIONS = 5
_data = torch._C.TensorBase.data


@torch.library.custom_op("gaudi_double::fused_attention", mutates_args=())
def _fused_attention(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, causal: bool, scale: float | None
) -> Tensor:
    """One kernel, which holds no score matrix on the card."""

    def attend(query, key, value, mask):
        return torch.nn.functional.scaled_dot_product_attention(query, key, value, mask, 0.0, causal, scale=scale)

    run = simulated.silicon.run if simulated.silicon and not query.is_cpu else lambda function, *args: function(*args)
    return run(attend, query, key, value, mask).contiguous()


@_fused_attention.register_fake
def _(query, key, value, mask, causal, scale):
    return query.new_empty(*query.shape[:-1], value.shape[-1])


class HPUGraph:
    def __init__(self, card):
        self.card, self.tape = card, None
        if not card.lazy:
            raise RuntimeError("HPUGraph class is available in lazy mode only.")

    def capture_begin(self, dry_run=False):
        card = self.card
        assert not dry_run, "reset() can't undo a dry run"
        if card.capturing:
            raise RuntimeError("FATAL ERROR :: MODULE:PT_DEVICE already a graph is being captured")
        card.mark_step()
        card.trip("begin")
        card.events.append("capture")
        card.capturing = True
        card.tape = self.tape = Tape(card, on_sync=lambda: None)  # nothing guards against a frozen value
        card.graphs.add(self)
        self.tape.__enter__()

    def capture_end(self):
        card = self.card
        if card.capturing:
            card.stop_recording()
            card.mark_step()
            card.trip("end")  # the flush comes first, so its error leaves the flag set
            card.capturing = False

    def replay(self, asynchronous=False):
        self.card.mark_step()
        self.card.trip("replay")
        self.card.events.append("replay")
        if self.tape:  # an empty graph replays without complaint
            self.tape.replay()

    def reset(self):
        """As in the bridge, this cuts short any capture, another graph's too."""
        self.card.stop_recording()
        self.card.capturing, self.tape = False, None
        self.card.graphs.discard(self)

    def __del__(self):
        if self.tape:
            self.reset()


class Gaudi(Card):
    out_of_memory = "[Rank:0] FATAL ERROR :: MODULE:PT_DEVMEM Allocation failed for size::2684354560 (2560)MB"

    def __init__(self):
        super().__init__()
        # The bridge reads its variables once, when it is loaded.
        self.lazy = os.environ.get("PT_HPU_LAZY_MODE", "0") == "1"
        self.has_kernels = os.path.isfile(os.environ.get("GC_KERNEL_PATH", ""))
        self.capturing, self.graphs, self.softmax_modes = False, weakref.WeakSet(), set()

    @property
    def live_graphs(self):
        return len(self.graphs)

    def assert_clean(self):
        assert not self.capturing and self.tape is None

    def stop_recording(self):
        tape, self.tape = self.tape, None
        if tape:
            tape.__exit__(None, None, None)

    def compile_graph(self):
        if not self.has_kernels:
            raise RuntimeError(STATUS_26)

    def mark_step(self, device_str="", sync=False):
        if self.lazy:
            self.events.append("mark_step")
            self.compile_graph()
            self.trip("mark_step")

    def synchronize(self):
        self.events.append("sync")
        self.compile_graph()
        self.trip("sync")

    def fused_attention(self, query, key, value, mask=None, dropout=0.0, causal=False, scale=None, mode="None", /):
        assert query.dim() == 4 and (mode == "None" or (mode, query.dtype) == ("fast", torch.bfloat16))
        self.softmax_modes.add(mode)
        return _fused_attention(query, key, value, mask, causal, scale)

    def admit(self, operator, tensors):
        if any(tensor.dim() > _MOST_DIMENSIONS for tensor in tensors):
            raise RuntimeError(f"{STATUS_26}{operator} has more than {_MOST_DIMENSIONS} dimensions")
        if "softmax" in operator:
            self.events.append("math attention")

    def data_of(self, tensor):
        """`.data` is another lazy tensor: what is written through it doesn't reach a graph that is recorded."""
        for graph in self.graphs if not tensor.is_cpu else ():
            graph.tape.keep_old_values(tensor)
        return _data.__get__(tensor)

    def modules(self):
        hpu = {
            "is_available": lambda: True,
            "get_device_name": lambda: "GAUDI2 double",
            "synchronize": self.synchronize,
            "memory_stats": lambda: dict(zip(("InUse", "MaxInUse", "Limit"), self.memory(), strict=True)),
            "HPUGraph": lambda: HPUGraph(self),
        }
        return {
            "": {},
            ".torch": {},
            ".torch.core": {"mark_step": self.mark_step},
            ".torch.hpu": hpu,
            ".torch.utils.internal": {"is_lazy": lambda: self.lazy},
            ".torch.hpex.kernels": {"FusedSDPA": types.SimpleNamespace(apply=self.fused_attention)},
        }


def _load_module_patches():
    """Under the bridge's own package name, by which sdgraph knows its code."""
    path = os.path.join(os.path.dirname(__file__), "gaudi_package", "habana_frameworks", "module_patches.py")
    spec = importlib.util.spec_from_file_location("habana_frameworks.module_patches", path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def install(monkeypatch, lazy):
    """With `lazy=None` the variables are left as they are; otherwise they are those of a working machine."""
    from sdgraph.runtime.targets.gaudi.device import GaudiDevice

    if lazy is not None:
        monkeypatch.setenv("PT_HPU_LAZY_MODE", str(int(lazy)))
        monkeypatch.setenv("GC_KERNEL_PATH", __file__)
    card = Gaudi()
    for name, members in card.modules().items():
        module = types.ModuleType(f"habana_frameworks{name}")
        module.__spec__ = importlib.machinery.ModuleSpec(module.__name__, None)
        vars(module).update(members)
        monkeypatch.setitem(sys.modules, module.__name__, module)
    place_tensors(monkeypatch, GaudiDevice, card)
    if card.lazy:
        _load_module_patches().install(monkeypatch)
        if card.silicon:
            monkeypatch.setattr(Tensor, "data", property(card.data_of, _data.__set__), raising=False)
    else:
        card.stand_in_for_compiler(monkeypatch, ["hpu_backend"], card.compile_graph)
    return card
