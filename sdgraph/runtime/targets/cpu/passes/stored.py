"""Moves linear layers to the kernel that reads weights as they are stored, and so needs no memory for a copy."""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from sdgraph._float32 import HALF_TYPES
from sdgraph.quantized import operators as quantized
from sdgraph.quantized.formats import FORMATS, INT8_BY_ROTATION
from sdgraph.runtime.passes import patterns
from sdgraph.runtime.passes.nodes import (
    Info,
    arguments,
    aten,
    calls,
    find,
    forward,
    info,
    insert,
    is_float32,
    only_user,
)
from sdgraph.runtime.passes.plan import Plan, is_quantized_weight, is_weight
from sdgraph.runtime.targets.cpu.kernels import operators, stored
from sdgraph.runtime.targets.cpu.kernels.arithmetics import FLOAT32, INT8, CpuArithmetic

# A layer with this many inputs and outputs belongs to a large transformer. It has so many tokens that unpacking costs
# nothing, or so few that it takes little of the time. Either way, a prepacked copy isn't worth its memory.
_WIDE = 2048
_FEWEST_FLOAT32_ROWS = 64  # torch reads a float32 weight in place, which is faster for fewer tokens


class _Weight(NamedTuple):
    """The arguments of `stored.StoredWeight`."""

    codes: Any
    scale: Any
    block_scales: Any
    format: str
    in_half: bool = False


def quantized_and_wide_layers(graph: fx.Graph, plan: Plan, allowed: CpuArithmetic = FLOAT32) -> None:
    """Run this before the pass that prepacks weights."""
    for node in find(graph, quantized.int8_linear):
        x, codes, scale, bias, rotation = node.args
        arithmetic = INT8 if INT8.is_fast(operators.in_use()) else allowed
        if info(node).nbytes:
            _use_kernel(node, x, _Weight(codes, scale, None, INT8_BY_ROTATION[rotation].name), bias, arithmetic, plan)  # type: ignore[index]
    for node, weight in _layers(graph, plan):
        if is_quantized_weight(weight.codes) or min(info(node.args[1]).shape) >= _WIDE:
            _use_kernel(node, node.args[0], weight, arguments(node)["bias"], allowed, plan)


def remaining_layers(graph: fx.Graph, plan: Plan, allowed: CpuArithmetic = FLOAT32) -> None:
    """These are the layers that weren't prepacked, because they are offloaded or there was no memory."""
    for node, weight in _layers(graph, plan):
        _use_kernel(node, node.args[0], weight, arguments(node)["bias"], allowed, plan)


def fast_dequantize(graph: fx.Graph, plan: Plan) -> None:
    """Unpack in C the weights of the products that torch computes, such as bfloat16 ones on a matrix unit."""
    for node in find(graph, quantized.dequantize):
        if (weight := _stored_form(node)) and not FORMATS[weight.format].rotation:
            shape, dtype = info(node)
            forward(node, _cast(insert(node, stored.dequantize, *weight, like=Info(shape, torch.float32)), dtype, node))


def _layers(graph: fx.Graph, plan: Plan) -> list[tuple[fx.Node, _Weight]]:
    found = []
    for node in find(graph, aten.linear.default):
        x, matrix, bias = (arguments(node)[name] for name in ("input", "weight", "bias"))
        shape = info(matrix).shape
        if not is_float32(node, x, matrix, bias) or len(shape) != 2 or (bias and info(bias).shape != shape[:1]):
            continue
        weight, rows = _stored_form(matrix), math.prod(info(x).shape[:-1])
        if weight and not plan.is_constant(node) and (weight.format != "f32" or rows >= _FEWEST_FLOAT32_ROWS):
            found.append((node, weight))
    return found


def _stored_form(matrix: Any) -> _Weight | None:
    while calls(matrix, aten.to.dtype) and info(matrix).dtype == torch.float32:
        matrix = matrix.args[0]
    if calls(matrix, quantized.dequantize):
        named = arguments(matrix)
        weight = _Weight(*(named[name] for name in _Weight._fields))
        return weight if stored.decoder_number(weight.format) >= 0 else None
    if is_weight(matrix) and info(matrix).dtype in (torch.float32, *HALF_TYPES):
        return _Weight(matrix, None, None, stored.PLAIN_FORMATS[info(matrix).dtype])
    return None


def _use_kernel(layer: fx.Node, x: Any, weight: _Weight, bias: Any, allowed: CpuArithmetic, plan: Plan) -> None:
    arithmetic = allowed if info(x).shape[-1] >= allowed.shortest_sum else FLOAT32
    if arithmetic.tolerance:
        plan.arithmetic = arithmetic
    tokens = _packed_tokens(layer, x, FORMATS[weight.format].rotation if weight.format in FORMATS else 0, arithmetic)
    (shape, dtype), user = info(layer), only_user(layer)
    activation = patterns.activation(user)
    last = user if user and activation else layer
    options = {"activation": activation, "releases_pages": plan.saves_memory}
    operands = tokens, tuple(weight), bias, shape, arithmetic.name
    result = insert(layer, stored.stored_linear, *operands, like=Info(shape, torch.float32), **options)
    forward(last, _cast(result, dtype, layer))


def _packed_tokens(layer: fx.Node, x: fx.Node, rotation: int, arithmetic: CpuArithmetic) -> fx.Node:
    """Reuse the packed input of an earlier layer if there is one, as for the projections of Q, K and V."""
    is_joined = calls(x, aten.cat.default) and arguments(x)["dim"] in (-1, len(info(x).shape) - 1)
    parts = list(arguments(x)["tensors"]) if is_joined else [x]
    if not all(len(info(part).shape) == len(info(x).shape) and info(part).nbytes for part in parts):
        parts = [x]
    wanted = (parts, rotation, arithmetic.name)
    if known := next(
        (user for user in parts[0].users if calls(user, stored.pack_tokens) and user.args == wanted), None
    ):
        if layer < known:
            layer.prepend(known)
        return known
    return insert(layer, stored.pack_tokens, *wanted, like=Info(info(x).shape, torch.float32))


def _cast(value: fx.Node, dtype: torch.dtype, before: fx.Node) -> fx.Node:
    if info(value).dtype == dtype:
        return value
    return insert(before, aten.to.dtype, value, dtype, like=Info(info(value).shape, dtype))
