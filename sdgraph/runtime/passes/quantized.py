"""Finds quantised weights in a graph, whichever library unpacks them, and rewrites them as sdgraph's two operators.

diffusers, ComfyUI and torchao each unpack a weight with their own operators. So this pass doesn't match code. It runs
the part of the graph that computes a layer's weight on random bytes, and compares the result with each known format.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, fx

from sdgraph.quantized import operators
from sdgraph.quantized.formats import FORMATS, Format, Parts

from .hoist import as_bytes
from .nodes import Info, ancestors, aten, calls, find, info, insert, replace, run_nodes
from .plan import Plan, is_quantized_weight, is_random, is_weight

_COMPARED_ROWS, _COMPARED_TOGETHER = 48, 16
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
            # Only a float32 result shows whether the library rounded its steps to float16.
            format, dtype = found[0], info(weight).dtype
            replace(weight, operators.dequantize, *parts, format, dtype, found[1] and dtype == torch.float32)


def unpack_in_graph(graph: fx.Graph, plan: Plan) -> None:
    """For a compiler or a lazy device: spell sdgraph's two operators out. The weights stay small on the device."""
    for node in find(graph, operators.int8_linear):
        replace(node, operators.portable_int8_linear, *node.args)
    for node in find(graph, operators.dequantize):
        parts = [_fp8_as_bytes(part, node) for part in node.args[:3]]
        replace(node, operators.portable_dequantize, *parts, *node.args[3:], **node.kwargs)


def rounds_activations(graph: fx.Graph) -> bool:
    """Whether the graph has a product of 8-bit activations."""
    names = (getattr(node.target, "__name__", "").partition(".")[0] for node in graph.nodes)
    return any(name.startswith(("int8_linear", "_int_mm", "_scaled_mm")) for name in names)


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
    return "literal" in node.meta and not node.meta["shared"]


def _parts_among(nodes: list[fx.Node]) -> list[fx.Node | None]:
    """Give the weights among these nodes their roles in `Parts`, by their sizes. Empty if there are too many."""
    weights = sorted(filter(is_weight, nodes), key=lambda node: -info(node).nbytes)
    small, floats = ([w for w in weights if (info(w).dtype.itemsize == 1) == wanted] for wanted in (True, False))
    if len(small) > 2 or len(floats) > 1:
        return []
    return [small[0], floats[0] if floats else None, small[1] if small[1:] else None]


def _identify(nodes: list[fx.Node], parts: list[Any], literals: Sequence[Tensor]) -> tuple[str, bool] | None:
    """Return the name of the format that the nodes unpack, and whether they compute in float16."""
    result, blank = (
        nodes[-1],
        Parts(*(part and torch.empty(info(part).shape, dtype=info(part).dtype, device="meta") for part in parts)),
    )
    formats = [
        f for f in FORMATS.values() if not f.fault_in(blank) and f.shape_of(blank.codes.shape) == info(result).shape
    ]
    known = {node: literals[node.meta["literal"]] for node in nodes if "literal" in node.meta}
    numbers = {node: number for number, node in enumerate(nodes)}
    steps = [
        (str(node.target), fx.map_arg((node.args, node.kwargs), numbers.get))
        for node in nodes
        if node.op != "placeholder"
    ]
    code = repr((steps, [node.meta.get("info") for node in nodes], [value.tolist() for value in known.values()]))
    if formats and code not in _recognised:
        random = np.random.default_rng(0)
        sample = Parts(*(part and _random_like(info(part), random) for part in parts))
        actual = run_nodes(nodes, known | {part: value for part, value in zip(parts, sample, strict=True) if part})
        rows = torch.from_numpy(random.integers(len(actual), size=_COMPARED_ROWS))
        pairs = ((f, in_half) for f in formats for in_half in (False, True))
        matches = ((f.name, in_half) for f, in_half in pairs if _agrees(actual[rows], f, _rows(sample, rows), in_half))
        _recognised[code] = next(matches, None)
    return _recognised.get(code)


def _random_like(like: Info, random: np.random.Generator) -> Tensor:
    if like.dtype.itemsize == 1:
        return torch.frombuffer(bytearray(random.bytes(like.nbytes)), dtype=like.dtype).view(like.shape)
    return torch.as_tensor(random.uniform(0.01, 0.1, like.shape)).to(like.dtype)


def _rows(parts: Parts, rows: Tensor) -> Parts:
    """Older versions of torch can't index an fp8 tensor."""
    return parts._replace(codes=as_bytes(parts.codes) if parts.codes.is_floating_point() else parts.codes).rows(rows)


def _agrees(actual: Tensor, format: Format, parts: Parts, in_half: bool) -> bool:
    """Random bytes give scales of every size, and some NaN. So each few values are compared by themselves."""
    expected, limit = format.dequantize(parts, in_half).to(actual.dtype), 8 * torch.finfo(actual.dtype).eps
    got, wanted = (
        x.double().flatten()[: x.numel() // _COMPARED_TOGETHER * _COMPARED_TOGETHER] for x in (actual, expected)
    )
    got, wanted = got.view(-1, _COMPARED_TOGETHER), wanted.view(-1, _COMPARED_TOGETHER)
    is_finite = wanted.isfinite().all(1)
    is_close = (got - wanted).norm(dim=1) <= limit * wanted.norm(dim=1)
    return bool(is_finite.float().mean() > 0.25 and is_close[is_finite].all())
