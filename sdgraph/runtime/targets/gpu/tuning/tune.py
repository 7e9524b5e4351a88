"""The autotuning pass. The rewrites that gain most for the time that they take to measure come first."""

from torch import fx

from sdgraph.runtime.passes.nodes import aten, find
from sdgraph.runtime.passes.plan import Plan
from sdgraph.runtime.passes.simplify import channels_last
from sdgraph.runtime.targets.gpu.device import GpuDevice

from . import fusions, libraries
from .tuner import Tuner


def tune(graph: fx.Graph, plan: Plan, device: GpuDevice) -> None:
    tuner = Tuner(device)
    with device.selected():
        last, first = (libraries.layout_seconds(graph, plan, tuner, layout) for layout in (True, False))
        suits_last = last <= first if last and first else device.prefers_channels_last
        is_channels_last = suits_last and bool(find(graph, aten.conv2d.default))
        if is_channels_last:
            channels_last(graph, plan)
            fusions.fuse_group_norms(graph, plan, tuner)
            libraries.choose_pointwise_convs(graph, plan, tuner)
            fusions.fuse_conv_sums(graph, plan, tuner)
        fusions.fuse_gates(graph, plan, tuner)
        fusions.fuse_layer_norms(graph, plan, tuner)
        if device.has_attention_kernels:
            libraries.choose_attention(graph, plan, tuner)
        if device.searches_convolutions:
            libraries.choose_conv_algorithms(graph, plan, tuner, is_channels_last)
    estimates = {"channels-last": last, "channels-first": first}
    plan.facts["tuning"] = tuner.finish() | {
        "layout": "channels-last" if is_channels_last else "channels-first",
        "layout_microseconds": {name: round(seconds * 1e6, 1) for name, seconds in estimates.items() if seconds},
    }
