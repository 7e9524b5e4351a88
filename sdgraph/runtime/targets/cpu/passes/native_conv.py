"""Runs convolutions on the C kernels: Winograd where it pays, else as a linear layer over patches."""

from __future__ import annotations

import math
from typing import Any

from torch import fx

from sdgraph.runtime.graph.nodes import arguments, aten, calls, find, info, is_float32, replace
from sdgraph.runtime.graph.plan import Plan
from sdgraph.runtime.targets.cpu.kernels import operators

from .native_packing import SHORTEST_NARROW_SUM, packed_weight

# With few tiles, reading a larger weight costs what the multiplications saved, unless it stays in cache.
_FEWEST_TILES, _FEWEST_TILES_IF_CACHED, _CACHED_WEIGHTS = 16, 6, 1 << 15
_TILES_TO_REPACK, _ROWS_TO_REPACK = 256, 512
_FEWEST_CHANNELS = 16  # below this the transforms outweigh the products
_LARGEST_PATCHES = 1 << 26


def _candidates(graph: fx.Graph, plan: Plan) -> list[tuple[fx.Node, tuple[int, int, int]]]:
    """Plain square convolutions and their side, stride and padding; the best gain per packed byte first."""
    found = []
    for node in find(graph, aten.conv2d.default):
        named = arguments(node)
        x, weight = named["input"], named["weight"]
        pairs = [set(info(weight).shape[2:]), set(named["stride"]), set(named["padding"]), set(named["dilation"])]
        is_plain = named["groups"] == 1 and len(info(x).shape) == 4 and pairs[3] == {1}
        is_layer = plan.is_constant(weight) and not plan.is_constant(x) and is_float32(node, x, weight, named["bias"])
        if is_plain and is_layer and all(len(pair) == 1 for pair in pairs):
            found.append((node, (min(pairs[0]), min(pairs[1]), min(pairs[2]))))
    return sorted(found, key=lambda pair: -_rows(pair[0]))


def _rows(conv: fx.Node) -> int:
    batch, _, height, width = info(conv).shape
    return batch * height * width


def _is_shortcut(conv: Any) -> bool:
    """Whether it is a ResNet block's skip connection: a 1x1 convolution of the tensor that the block normalises.

    That tensor has channels a hundred times larger than the rest, and the next norm amplifies the small ones. On flat
    pictures, rounding these few layers of a trained UNet gave ten times the error of rounding all the others.
    """
    is_pointwise = info(conv.args[1]).shape[2:] == (1, 1)
    return is_pointwise and any(calls(user, aten.group_norm.default) for user in conv.args[0].users)


def winograd(graph: fx.Graph, plan: Plan, mixed: bool = False) -> None:
    for node, geometry in _candidates(graph, plan):
        (batch, outputs, height, width), channels = info(node).shape, info(node.args[0]).shape[1]
        if geometry != (3, 1, 1) or channels < _FEWEST_CHANNELS:
            continue
        fewest = _FEWEST_TILES_IF_CACHED if channels * outputs <= _CACHED_WEIGHTS else _FEWEST_TILES
        narrow = mixed and channels >= SHORTEST_NARROW_SUM
        for side in (4, 2):
            tiles = batch * math.ceil(height / side) * math.ceil(width / side)
            if tiles < fewest:
                continue
            shape = ((side + 2) ** 2, *operators.packed_shape(outputs, channels, narrow))
            repack = tiles >= _TILES_TO_REPACK or (plan.is_frugal and (side == 2 or tiles >= _TILES_TO_REPACK // 2))
            if packed := packed_weight(node, operators.pack_winograd, shape, plan, repack, side, narrow=narrow):
                replace(node, operators.winograd_conv, node.args[0], packed, arguments(node)["bias"], outputs)
                break


def patch_conv(graph: fx.Graph, plan: Plan, mixed: bool = False) -> None:
    for node, geometry in _candidates(graph, plan):
        outputs, depth = info(node).shape[1], math.prod(info(node.args[1]).shape[1:])
        if geometry == (1, 1, 0) or _rows(node) * depth <= _LARGEST_PATCHES:
            narrow = mixed and info(node.args[0]).shape[1] >= SHORTEST_NARROW_SUM and not _is_shortcut(node)
            shape = operators.packed_shape(outputs, depth, narrow)
            repack = _rows(node) >= _ROWS_TO_REPACK or plan.is_frugal
            if packed := packed_weight(node, operators.pack_linear, shape, plan, repack, narrow=narrow):
                replace(node, operators.patch_conv, node.args[0], packed, arguments(node)["bias"], outputs, geometry)
