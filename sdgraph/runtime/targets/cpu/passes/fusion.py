"""Moves norms to the C kernels, and fuses small operators into the kernels next to them, to save trips to memory."""

import itertools
from typing import Any

import torch
from torch import fx

from sdgraph.runtime.passes import patterns
from sdgraph.runtime.passes.nodes import Info, arguments, aten, calls, discard, find, info, insert, is_float32, replace
from sdgraph.runtime.passes.plan import Plan
from sdgraph.runtime.targets.cpu.kernels import operators

_CONVS = (operators.winograd_conv, operators.patch_conv)


def norms(graph: fx.Graph, plan: Plan) -> None:
    """A group norm becomes two nodes: its statistics, and their application, which a convolution can absorb."""
    for node in find(graph, aten.group_norm.default, aten.layer_norm.default):
        named = arguments(node)
        x, weight, bias = named["input"], named["weight"], named["bias"]
        if not is_float32(node, x, weight, bias):
            continue
        if node.target is aten.group_norm.default:
            batch, channels = info(x).shape[:2]
            like = Info((batch, 2, channels), torch.float32)
            affine = insert(node, operators.group_affine, x, named["num_groups"], weight, bias, named["eps"], like=like)
            norm = patterns.group_norm(node)
            replace(norm.last, operators.apply_affine, x, affine, norm.activated)
        elif len(named["normalized_shape"]) == 1:
            replace(node, operators.layer_norm, x, weight, bias, named["eps"])


def fuse_gates(graph: fx.Graph, plan: Plan) -> None:
    """Fuse GEGLU into its linear layer. This runs before `fuse_rows`, which would take the gate for itself."""
    for product in find(graph, aten.mul.Tensor):
        _absorb_gate(product)


def fuse_neighbours(graph: fx.Graph, plan: Plan) -> None:
    """Fuse a norm and an upsampling into the convolution after them, and a sum into the layer before it."""
    for conv in find(graph, *_CONVS):
        _absorb_input(conv)
    for total in find(graph, aten.add.Tensor):
        _absorb_sum(total)
    for total in find(graph, aten.add.Tensor):
        _absorb_sum_of_feature_maps(total)


def _absorb_input(conv: fx.Node) -> None:
    source: Any = conv.args[0]
    if calls(source, aten.upsample_nearest2d.vec) and len(source.users) == 1 and _doubles(source):
        conv.update_kwarg("doubled", True)
        source = _bypass(conv, source)
    # A convolution over patches would compute the activation again for each position of its kernel.
    # That kernel is square, and its side is the first number of the geometry, `args[4]`.
    is_read_few_times = conv.target is operators.winograd_conv or conv.args[4][0] == 1  # type: ignore[index]
    if calls(source, operators.apply_affine) and len(source.users) == 1 and is_read_few_times:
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
    is_plain_layer = calls(layer, operators.linear) and len(layer.users) == 1 and not layer.kwargs
    if is_plain_layer and width[0] % operators.panel() == 0:
        replace(product, operators.linear, *layer.args[:3], *width, gated=True)


def _absorb_sum(total: fx.Node) -> None:
    for layer, other in itertools.permutations(patterns.terms(total), 2):
        if not (calls(layer, *_CONVS, operators.linear) and len(layer.users) == 1):
            continue
        role = patterns.role_of_term(layer, other)
        if role and role not in layer.kwargs and (role == "residual" or layer.target is operators.winograd_conv):
            kernel: Any = layer.target
            replace(total, kernel, *layer.args, **layer.kwargs, **{role: other})
            return


def _absorb_sum_of_feature_maps(total: fx.Node) -> None:
    """A UNet's transformer turns its last linear layer's tokens back into a feature map, and adds its input to that."""
    feature_map: Any
    for feature_map, other in itertools.permutations(patterns.terms(total), 2):
        is_permuted = calls(feature_map, aten.permute.default) and list(feature_map.args[1]) == [0, 3, 1, 2]
        if not (is_permuted and calls(pixels := feature_map.args[0], aten.reshape.default)):
            continue
        layer = pixels.args[0]
        may_fuse = all(len(node.users) == 1 for node in (layer, pixels, feature_map)) and "residual" not in layer.kwargs
        if calls(layer, operators.linear) and may_fuse and info(other) == info(feature_map):
            # The kernel reads its residual as a flat array, so the pixels need no reshaping into tokens.
            residual = insert(total, aten.permute.default, other, [0, 2, 3, 1], like=info(pixels))
            tokens = insert(total, operators.linear, *layer.args, **layer.kwargs, residual=residual, like=info(layer))
            summed = insert(total, aten.reshape.default, tokens, list(info(pixels).shape), like=info(pixels))
            replace(total, aten.permute.default, summed, [0, 3, 1, 2])
            return
