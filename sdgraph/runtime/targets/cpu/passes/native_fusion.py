"""Folds the small operators round a native convolution or linear layer into it, saving a trip to memory each."""

from __future__ import annotations

import itertools
from typing import Any

from torch import fx

from sdgraph.runtime.graph import patterns
from sdgraph.runtime.graph.nodes import arguments, aten, calls, discard, find, info, only_user, replace
from sdgraph.runtime.graph.plan import Plan
from sdgraph.runtime.targets.cpu.kernels import operators

_CONVS = (operators.winograd_conv, operators.patch_conv)


def native_fusion(graph: fx.Graph, plan: Plan) -> None:
    for conv in find(graph, *_CONVS):
        _absorb_input(conv)
    for product in find(graph, aten.mul.Tensor):
        _absorb_gate(product)
    for total in find(graph, aten.add.Tensor):
        _absorb_sum(total)


def _absorb_input(conv: fx.Node) -> None:
    source: Any = conv.args[0]
    if calls(source, aten.upsample_nearest2d.vec) and only_user(source) and _doubles(source):
        conv.update_kwarg("doubled", True)
        source = _bypass(conv, source)
    # Patches would compute the activation once per tap.
    is_read_few_times = conv.target is operators.winograd_conv or conv.args[4][0] == 1  # type: ignore[index]
    if calls(source, operators.apply_affine) and only_user(source) and is_read_few_times:
        conv.update_kwarg("affine", source.args[1])
        conv.update_kwarg("activated", source.args[2])
        _bypass(conv, source)


def _bypass(conv: fx.Node, source: Any) -> Any:
    conv.update_arg(0, source.args[0])
    discard(source)
    return conv.args[0]


def _doubles(upsample: Any) -> bool:
    factors = arguments(upsample)["scale_factors"]
    doubled = tuple(2 * side for side in info(upsample.args[0]).shape[2:])
    return info(upsample).shape[2:] == doubled and (factors is None or set(factors) == {2})


def _absorb_gate(product: fx.Node) -> None:
    layer, width = patterns.geglu_input(product), info(product).shape[-1:]
    if calls(layer, operators.linear) and only_user(layer) and not layer.kwargs and width[0] % operators.panel() == 0:
        replace(product, operators.linear, *layer.args[:3], *width, gated=True)


def _absorb_sum(total: fx.Node) -> None:
    for layer, other in itertools.permutations(patterns.terms(total), 2):
        if not (calls(layer, *_CONVS, operators.linear) and only_user(layer)):
            continue
        role = patterns.role_of_term(layer, other)
        if role and role not in layer.kwargs and (role == "residual" or layer.target is operators.winograd_conv):
            kernel: Any = layer.target
            replace(total, kernel, *layer.args, **layer.kwargs, **{role: other})
            return
