"""Passes that move convolutions, linear layers and attention to the C kernels, and prepack their weights.

Each takes the arithmetic that it may use. A layer whose sums are too short for that stays in float32.
"""

import math
from typing import Any

from torch import fx

from sdgraph._float32 import HALF_TYPES
from sdgraph.runtime.passes.nodes import Info, arguments, aten, calls, discard, find, info, insert, is_float32, replace
from sdgraph.runtime.passes.plan import Plan, is_random
from sdgraph.runtime.targets.cpu.kernels import operators
from sdgraph.runtime.targets.cpu.kernels.arithmetics import FLOAT32, CpuArithmetic

# With few tiles, reading Winograd's larger weight costs what its fewer multiplications save, unless it stays in cache.
_FEWEST_TILES, _FEWEST_TILES_IF_CACHED, _CACHED_WEIGHTS = 16, 6, 1 << 15
_TILES_TO_REPACK, _ROWS_TO_REPACK = 256, 512  # with this much work, a layer gains even if it is packed on every call
_FEWEST_CHANNELS = 16  # below this, Winograd's transforms outweigh its products
_LARGEST_PATCHES = 1 << 26
_LONGEST_QUANTIZED_HEAD = 4096  # a head has one scale; in a longer one, the rounding could overflow the sum (int16.h)
_FEWEST_QUERIES = 8  # they fill the vector lanes


def winograd(graph: fx.Graph, plan: Plan, allowed: CpuArithmetic = FLOAT32) -> None:
    for node, geometry in _plain_convolutions(graph, plan):
        (batch, outputs, height, width), channels = info(node).shape, info(node.args[0]).shape[1]
        if geometry != (3, 1, 1) or channels < _FEWEST_CHANNELS:
            continue
        fewest = _FEWEST_TILES_IF_CACHED if channels * outputs <= _CACHED_WEIGHTS else _FEWEST_TILES
        arithmetic = allowed if channels >= allowed.shortest_sum else FLOAT32
        for side in (4, 2):
            tiles = batch * math.ceil(height / side) * math.ceil(width / side)
            shape = ((side + 2) ** 2, *operators.packed_shape(outputs, channels, arithmetic.name))
            repack = tiles >= _TILES_TO_REPACK or (plan.saves_memory and (side == 2 or tiles >= _TILES_TO_REPACK // 2))
            if tiles >= fewest and (packed := _packed(node, plan, arithmetic, repack, shape, side)):
                replace(node, operators.winograd_conv, node.args[0], packed, arguments(node)["bias"], outputs)
                break


def patch_conv(graph: fx.Graph, plan: Plan, allowed: CpuArithmetic = FLOAT32) -> None:
    for node, geometry in _plain_convolutions(graph, plan):
        outputs, depth = info(node).shape[1], math.prod(info(node.args[1]).shape[1:])
        if geometry == (1, 1, 0) or _rows(node) * depth <= _LARGEST_PATCHES:
            may_round = info(node.args[0]).shape[1] >= allowed.shortest_sum and not _is_shortcut(node)
            if packed := _packed_matrix(node, plan, allowed if may_round else FLOAT32, outputs, depth):
                replace(node, operators.patch_conv, node.args[0], packed, arguments(node)["bias"], outputs, geometry)


def linear(graph: fx.Graph, plan: Plan, allowed: CpuArithmetic = FLOAT32) -> None:
    for node in sorted(find(graph, aten.linear.default), key=_rows, reverse=True):  # the best gain per byte first
        x, weight, bias = (arguments(node)[name] for name in ("input", "weight", "bias"))
        if not (is_float32(node, x, weight, bias) and plan.is_constant(weight)) or plan.is_constant(x):
            continue
        shape = info(weight).shape
        if len(shape) == 2 and (bias is None or info(bias).shape == shape[:1]):
            arithmetic = allowed if shape[1] >= allowed.shortest_sum else FLOAT32
            if packed := _packed(
                node, plan, arithmetic, False, operators.packed_shape(shape[0], shape[1], arithmetic.name)
            ):
                replace(node, operators.linear, x, packed, bias, shape[0])


def attention(graph: fx.Graph, plan: Plan, allowed: CpuArithmetic = FLOAT32) -> None:
    for node in find(graph, aten.scaled_dot_product_attention.default):
        named = arguments(node)
        parts = [named[name] for name in ("query", "key", "value")]
        query, key, value = (info(part).shape for part in parts)
        if named["attn_mask"] is not None or named["is_causal"] or is_random(node) or not is_float32(node, *parts):
            continue
        if len(query) == 4 and key == value and key[:2] == query[:2] and query[2] >= _FEWEST_QUERIES:
            scale = query[3] ** -0.5 if named["scale"] is None else named["scale"]
            may_round = min(query[3], key[2]) >= allowed.shortest_sum and query[3] <= _LONGEST_QUANTIZED_HEAD
            replace(node, operators.attention, *parts, scale, _use(allowed if may_round else FLOAT32, plan))


def _use(arithmetic: CpuArithmetic, plan: Plan) -> str:
    if arithmetic is not FLOAT32:
        plan.arithmetic = arithmetic
    return arithmetic.name


def _packed_matrix(layer: fx.Node, plan: Plan, arithmetic: CpuArithmetic, outputs: int, depth: int) -> fx.Node | None:
    shape, repack = operators.packed_shape(outputs, depth, arithmetic.name), _rows(layer) >= _ROWS_TO_REPACK
    return _packed(layer, plan, arithmetic, repack or plan.saves_memory, shape)


def _packed(layer: Any, plan: Plan, arithmetic: CpuArithmetic, repack: bool, shape: Any, *side: int) -> fx.Node | None:
    """Add a node that packs the layer's weight, for Winograd if a tile's `side` is given.

    If there is no memory to keep the result, return None, unless `repack` says that packing on every call pays.
    """
    pack = operators.pack_winograd if side else operators.pack_linear
    weight: Any = layer.args[1]
    if calls(weight, aten.to.dtype) and info(weight.args[0]).dtype in HALF_TYPES:
        weight = weight.args[0]  # packing casts it too, and then no float32 copy is kept
    packed = insert(layer, pack, weight, *side, arithmetic.name, like=Info(shape, arithmetic.packed_dtype))
    if plan.keep(packed) or repack:
        _use(arithmetic, plan)
        return packed
    discard(packed)
    return None


def _plain_convolutions(graph: fx.Graph, plan: Plan) -> list[tuple[fx.Node, tuple[int, int, int]]]:
    """Find the square convolutions, each with its side, stride and padding. The best gain per packed byte is first."""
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


def _rows(layer: fx.Node) -> int:
    """How many tokens or pixels a layer has."""
    shape = info(layer).shape
    return math.prod(shape[:-1]) if calls(layer, aten.linear.default) else shape[0] * shape[2] * shape[3]


def _is_shortcut(conv: Any) -> bool:
    """Whether it is a ResNet block's skip connection: a 1x1 convolution of the tensor that the block normalises.

    That tensor has channels a hundred times larger than the rest, and the next norm amplifies the small ones. On flat
    pictures, rounding these few layers of a trained UNet gave ten times the error of rounding all the others.
    """
    is_pointwise = info(conv.args[1]).shape[2:] == (1, 1)
    return is_pointwise and any(calls(user, aten.group_norm.default) for user in conv.args[0].users)
