"""Counts the kernels that a guided full-size step would launch on a CUDA card, and the bytes that they would move.

The tensors are fake. A kernel is taken to read each operand once and to write each result once.
`python -m tests.launches` prints the table of docs/gpu.md.
"""

import functools
from unittest import mock

import torch
from torch import fx, nn
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from sdgraph.bench.seeded import config_of
from sdgraph.formats.config import read_config
from sdgraph.models.networks import build_unet
from sdgraph.pipeline.step import Conditioning, Denoiser
from sdgraph.runtime import lowering, program
from sdgraph.runtime.guards.scalars import ScalarUse
from sdgraph.runtime.passes.hoist import hoist
from sdgraph.runtime.passes.nodes import aten
from sdgraph.runtime.passes.plan import Plan
from sdgraph.runtime.passes.simplify import deduplicate, simplify
from sdgraph.runtime.targets.gpu.device import GpuDevice
from sdgraph.runtime.targets.gpu.kernels import launching
from sdgraph.runtime.targets.gpu.tuning import tune
from sdgraph.runtime.trace import tracing
from sdgraph.runtime.trace.tracer import Tracer, tensors_in

CARD = torch.device("cuda", 0)
MODELS = {"sd15": ("SD 1.5, 512 px", 64), "sdxl": ("SDXL, 1024 px", 128)}
_WINNERS = ("triton, split groups", "triton", "matrix product")
_FREE = ("empty", "new_empty", "empty_like", "_unsafe_view", "device")


def _is_channels_last(tensor):
    return tensor.dim() == 4 and tensor.stride(1) == 1 and tensor.shape[1] > 1


def _bytes(*values):
    sizes = ((tensor.numel() * tensor.itemsize, tensor.untyped_storage().nbytes()) for tensor in tensors_in(values))
    return sum(map(min, sizes))


class Count(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.launches = self.bytes = self.convolutions = 0
        self.layout_copies = []  # how many convolutions came before each

    def add(self, *tensors):
        self.launches += 1
        self.bytes += _bytes(*tensors)

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        name = func.overloadpacket.__name__
        result = self._convolve(func, *args) if name == "convolution" else func(*args, **(kwargs or {}))
        if name == "native_group_norm":  # moments, then each channel's scale, then the result
            self.add(args[0]), self.add(result[1:]), self.add(args[0], result[0])
        elif not (func.is_view or name in (*_FREE, "convolution")) and tensors_in(result):
            self.add(args, result)
        if name in ("clone", "_to_copy") and args[0].dim() >= 3 and _innermost(args[0]) != _innermost(result):
            self.layout_copies.append(self.convolutions)
        return result

    def _convolve(self, func, x, weight, bias, *geometry):
        """cuDNN's rule: channels-last if either operand is. The bias is a kernel of its own."""
        is_last = _is_channels_last(x) or (_is_channels_last(weight) and not weight.is_contiguous())
        layout = torch.channels_last if is_last else torch.contiguous_format
        for operand in (x, weight):
            if not operand.is_contiguous(memory_format=layout):
                self.add(operand, operand)
                self.layout_copies.append(self.convolutions)
        result = torch.empty_like(func(x, weight, None, *geometry), memory_format=layout)
        self.add(x, weight, result)
        self.convolutions += 1
        if bias is not None:
            self.add(result, result)
        return result


def _innermost(tensor):
    return min((axis for axis in range(tensor.dim()) if tensor.shape[axis] > 1), key=tensor.stride, default=0)


class FlashAttention(TorchFunctionMode):
    """torch asks the card which kernel to take."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func in (functional.scaled_dot_product_attention, aten.scaled_dot_product_attention.default):
            return aten._scaled_dot_product_flash_attention(*args[:3])[0]
        return func(*args, **(kwargs or {}))


class FusionsWin:
    def __init__(self, device):
        self.times, self.finish = lambda problem: {}, dict

    def winner(self, problem):
        return next((problem.candidates[name].run for name in _WINNERS if name in problem.candidates), None)


def _step(name):
    """The denoiser on the meta device, its inputs, and how many of them last for a request."""
    spec, side = read_config(config_of(name)).unet, MODELS[name][1]
    with torch.device("meta"):
        denoiser = Denoiser(build_unet(spec).half()).eval()
        invariant = [torch.empty(2, 77, spec.context_dim), torch.empty(1, 1, 1, 1)]
        invariant += [torch.empty(2, denoiser.unet.add_embedding.linear_1.in_features)] if name == "sdxl" else []
        return denoiser, [*invariant, torch.empty(1, 4, side, side), torch.empty(32)], len(invariant)


def _run(denoiser, weights, inputs):
    named = dict(zip(dict(denoiser.named_parameters()), weights, strict=True))
    return [torch.func.functional_call(denoiser, named, (Conditioning(*inputs[:-2]), *inputs[-2:]))]


def _trace(denoiser, inputs):
    tracer, host = Tracer(), torch.device("cpu")
    weights, inputs = ([tracer.fake(tensor, host) for tensor in part] for part in (denoiser.parameters(), inputs))
    for index, weight in enumerate(weights):
        tracer.add_weight(weight, index)
    return tracing.trace(tracer, lambda: _run(denoiser, weights, inputs), inputs, ScalarUse(), host)


@torch.no_grad()
def count(name):
    """Diffusers' own step, the graph without tuning, and the graph where every fusion wins."""
    denoiser, inputs, invariant_count = _step(name)
    trace, counts = _trace(denoiser, inputs), [Count(), Count(), Count()]
    card = mock.MagicMock(untimed_passes=GpuDevice.untimed_passes)
    pass_lists = (
        GpuDevice.passes(card, "interpreted"),
        [*GpuDevice.untimed_passes, functools.partial(tune.tune, device=card)],
    )
    with mock.patch.object(tune, "Tuner", FusionsWin):
        lowered = [_rewritten(trace, passes, invariant_count) for passes in pass_lists]
    with FakeTensorMode(allow_non_fake_inputs=True), FlashAttention():
        weights, inputs, literals = (
            [torch.empty(tensor.shape, dtype=tensor.dtype, device=CARD) for tensor in part]
            for part in (denoiser.parameters(), inputs, trace.literals)
        )
        with counts[0]:
            _run(denoiser, weights, inputs)
        for parts, tally in zip(lowered, counts[1:], strict=True):
            constants = [program._evaluate(node, weights, literals) for node in parts.constants]
            values = fx.GraphModule(nn.Module(), parts.prologue).forward(*constants, *inputs[:invariant_count])
            main = fx.GraphModule(nn.Module(), parts.main).forward
            with mock.patch.object(launching, "launch", lambda _, __, *given, to=tally, **___: to.add(given)), tally:
                main(*constants, *values, *inputs[invariant_count:])
    return counts


def _rewritten(trace, passes, invariant_count):
    graph, plan = fx.Graph(), Plan(1 << 40)
    graph.output(graph.graph_copy(trace.graph, {}))
    lowering._move(graph, CARD)
    for rewrite in (simplify, deduplicate, *passes):
        plan.survey(graph)
        rewrite(graph, plan)
    return hoist(graph, plan, range(invariant_count))


def rows(name, counts):
    labels = ("plain diffusers", "`SDGRAPH_TUNE=0`", "every fusion winning")
    for label, tally in zip(labels, counts, strict=True):
        copies = sum(0 < before < tally.convolutions for before in tally.layout_copies)
        yield f"| {MODELS[name][0]}, {label} | {tally.launches:,} | {tally.bytes / 1e9:.1f} | {copies} |"


if __name__ == "__main__":
    for model in MODELS:
        print(*rows(model, count(model)), sep="\n")
