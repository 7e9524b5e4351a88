"""Finds quantised weights in a graph, whichever library unpacks them, and rewrites that code as one operator.

The operators are `dequantize` and `int8_linear`, from `sdgraph/quantized/operators.py`.

diffusers, ComfyUI and torchao each unpack a weight with their own operators. So this pass doesn't match code. It runs
the part of the graph that computes a layer's weight on random bytes, and compares the result with each known format.
"""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx
from torch.nn import functional

from sdgraph._float32 import HALF_TYPES, InFloat32
from sdgraph.quantized import operators
from sdgraph.quantized.formats import FORMATS, Format, Parts, rows_at_once

from .hoist import as_bytes
from .nodes import Info, ancestors, aten, calls, find, info, insert, replace, run_nodes
from .plan import Plan, is_quantized_weight, is_random, is_weight

# None of these operators treats some values differently from others, as `clamp` would. So random ones test them all.
_UNPACKING = re.compile(
    "view|reshape|flatten|unflatten|expand|t|transpose|permute|squeeze|unsqueeze|slice|select|split|split_with_sizes|"
    "chunk|getitem|cat|stack|contiguous|clone|alias|detach|to|_to_copy|type_as|arange|mul|div|add|sub|neg|"
    "__(and|or|lshift|rshift)__|bitwise_.*|dequantize_.*"  # the last are comfy-kitchen's
)
_COMPARED_TOGETHER, _SAME_IN_FLOAT32 = 16, 2e-6
_recognised: dict[str, tuple[str, bool] | None] = {}  # the results of `_identify`, by the code that it ran


def recognise_quantized(graph: fx.Graph, plan: Plan) -> None:
    if not any(map(is_quantized_weight, graph.nodes)):
        return
    for node in list(graph.nodes):
        if product := node.op == "call_function" and operators.int8_product_arguments(
            node.target, node.args, node.kwargs
        ):
            if info(node).dtype == info(product[0]).dtype:
                replace(node, operators.int8_linear, *product)
        elif calls(node, aten.mm.default, aten.addmm.default) and not node.kwargs and _unpacking_of(node.args[-1]):
            _write_as_linear(node)
    for layer in find(graph, aten.linear.default):
        weight: Any = layer.args[1]
        if calls(weight, operators.dequantize) or not (nodes := _unpacking_of(weight)):
            continue
        if (parts := _parts_among(nodes)) and (found := _identify(nodes, parts, plan.literals)):
            replace(weight, operators.dequantize, *parts, found[0], info(weight).dtype, found[1])


def unpack_in_graph(graph: fx.Graph, plan: Plan) -> None:
    """For a compiler or a lazy device: write the two operators in plain ones. The weights stay small on the device."""
    for node in find(graph, operators.int8_linear):
        replace(node, operators.portable_int8_linear, *node.args)
    for node in find(graph, operators.dequantize):
        parts = [_fp8_as_bytes(part, node) for part in node.args[:3]]
        replace(node, operators.portable_dequantize, *parts, *node.args[3:], **node.kwargs)


def rounds_activations(graph: fx.Graph) -> bool:
    """Whether the graph has a product of 8-bit activations."""
    return any(_name_of(node).startswith(("int8_linear", "_int_mm", "_scaled_mm")) for node in graph.nodes)


def _fp8_as_bytes(part: Any, user: fx.Node) -> Any:
    if part is None or not info(part).dtype.is_floating_point or info(part).dtype.itemsize > 1:
        return part
    return insert(user, as_bytes, part, like=Info(info(part).shape, torch.uint8))


def _write_as_linear(product: fx.Node) -> None:
    *bias, x, transposed = product.args
    shape, dtype = info(transposed)
    if not bias or info(bias[0]).shape == shape[1:]:
        weight = insert(product, aten.t.default, transposed, like=Info(shape[::-1], dtype))
        replace(product, aten.linear.default, x, weight, *bias)


def _unpacking_of(matrix: Any) -> list[fx.Node]:
    """The nodes that compute a float matrix from a quantised weight, in order. Empty if it has another origin."""
    nodes = ancestors(matrix, lambda node: node.op != "placeholder" or is_weight(node) or _is_own_literal(node))
    is_float_matrix = len(info(matrix).shape) == 2 and info(matrix).dtype.is_floating_point
    return nodes if is_float_matrix and any(map(is_quantized_weight, nodes)) and not any(map(is_random, nodes)) else []


def _is_own_literal(node: fx.Node) -> bool:
    """Whether it is a constant that the traced code made itself. Nobody else can change that."""
    return "literal" in node.meta and not node.meta["shared"]


def _parts_among(nodes: list[fx.Node]) -> list[fx.Node | None]:
    """Give the weights among these nodes their roles in `Parts`, by their sizes. Empty if there are too many."""
    weights = sorted(filter(is_weight, nodes), key=lambda node: -info(node).nbytes)
    of_bytes, floats = ([w for w in weights if (info(w).dtype.itemsize == 1) == wanted] for wanted in (True, False))
    if len(of_bytes) > 2 or len(floats) > 1:
        return []
    return [of_bytes[0], floats[0] if floats else None, of_bytes[1] if of_bytes[1:] else None]


def _identify(nodes: list[fx.Node], parts: list[Any], literals: Sequence[Tensor]) -> tuple[str, bool] | None:
    """Return the name of the format that the nodes unpack, and whether they compute in float16."""
    blank = Parts(*(part and torch.empty(info(part).shape, dtype=info(part).dtype, device="meta") for part in parts))
    shape, operations = info(nodes[-1]).shape, [node for node in nodes if node.op != "placeholder"]
    formats = [one for one in FORMATS.values() if not one.fault_in(blank) and one.shape_of(blank.codes.shape) == shape]
    if not formats or not all(_UNPACKING.fullmatch(_name_of(node)) for node in operations):
        return None
    known = {node: literals[node.meta["literal"]] for node in nodes if "literal" in node.meta}
    numbers = {node: number for number, node in enumerate(nodes)}
    steps = [(str(node.target), fx.map_arg((node.args, node.kwargs), numbers.get)) for node in operations]
    code = repr((steps, [node.meta.get("info") for node in nodes], [value.tolist() for value in known.values()]))
    if code not in _recognised:
        random = np.random.default_rng(0)
        sample = Parts(*(part and _random_like(info(part), random) for part in parts))
        known |= {part: value for part, value in zip(parts, sample, strict=True) if part}
        # Rounding to a half type would hide a small difference. So such a weight is computed in float32 here.
        is_half = info(nodes[-1]).dtype in HALF_TYPES
        with InFloat32() if is_half else contextlib.nullcontext():
            actual = run_nodes(nodes, known)
        is_rounded = is_half and any(_name_of(node).startswith("dequantize_") for node in operations)
        if is_rounded and any(_name_of(node) in ("mul", "div", "add", "sub") for node in operations):
            formats = []
        limit = 2 * torch.finfo(info(nodes[-1]).dtype).eps if is_rounded else _SAME_IN_FLOAT32
        candidates = ((one, in_half) for one in formats for in_half in (False, True))
        found = ((one.name, in_half) for one, in_half in candidates if _agrees(actual, one, sample, in_half, limit))
        _recognised[code] = next(found, None)
    return _recognised[code]


def _name_of(node: fx.Node) -> str:
    return getattr(node.target, "__name__", "").partition(".")[0]


def _random_like(like: Info, random: np.random.Generator) -> Tensor:
    if like.dtype.itemsize == 1:
        return torch.frombuffer(bytearray(random.bytes(like.nbytes)), dtype=like.dtype).view(like.shape)
    return torch.as_tensor(random.uniform(0.01, 0.1, like.shape)).to(like.dtype)


def _agrees(actual: Tensor, format: Format, parts: Parts, in_half: bool, limit: float) -> bool:
    """Random bytes give scales of every size, and some NaN. So the error is taken for each 16 values, if finite."""
    step, compared = rows_at_once(actual.shape[1]), 0
    for start in range(0, len(actual), step):
        rows = slice(start, start + step)
        pair = actual[rows].flatten(), format.dequantize(parts.rows(rows), in_half).flatten()
        got, wanted = (functional.pad(x, (0, -len(x) % _COMPARED_TOGETHER)).view(-1, _COMPARED_TOGETHER) for x in pair)
        peaks = wanted.abs().amax(1)
        if not (((got - wanted).abs().amax(1) <= limit * peaks) | ~(is_finite := peaks.isfinite())).all():
            return False
        compared += int(is_finite.sum()) * _COMPARED_TOGETHER
    return compared > actual.numel() / 4
