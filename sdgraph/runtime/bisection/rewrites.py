"""The two workarounds that keep an operator on its backend: decomposing it, and computing it in float32."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch._decomp import core_aten_decompositions, get_decompositions
from torch.utils._python_dispatch import TorchDispatchMode

from sdgraph._float32 import HALF_TYPES
from sdgraph.quantized import operators
from sdgraph.reporting.faults import DECOMPOSED, IN_FLOAT32
from sdgraph.runtime.guards.scalars import ScalarUse
from sdgraph.runtime.passes.nodes import aten, info
from sdgraph.runtime.trace.tracer import Tracer, tensors_in
from sdgraph.runtime.trace.tracing import Trace, TraceError, trace

from .graphs import copy_of, is_operator, operator_of, outputs_of

# PyTorch's core operator set keeps these whole, but has decompositions for them.
_ALSO_DECOMPOSED = (aten.native_group_norm, aten.native_layer_norm, aten._softmax, aten.gelu, aten.addmm)


def rewritten(graph: fx.Graph, workaround_of: Callable[[fx.Node], str | None], device: torch.device) -> fx.Graph:
    """Copy a graph, with the workarounds that `workaround_of` names. `device` is the graph's accelerator."""

    def rewrite(node: fx.Node, new: fx.Graph, copies: dict[fx.Node, Any]) -> Any:
        if not (replacement := is_operator(node) and replacement_for(node, workaround_of(node), device)):
            return new.node_copy(node, copies.__getitem__)
        placeholders = [one for one in replacement.graph.nodes if one.op == "placeholder"]
        known = {one: copies[node.all_input_nodes[one.meta["input"]]] for one in placeholders}
        results = new.graph_copy(replacement.graph, known)
        for one in filter(is_operator, replacement.graph.nodes):
            known[one].meta["module"] = node.meta.get("module", "")
        return results[0] if "info" in node.meta else list(results)  # type: ignore[index, arg-type]

    new = copy_of(graph, rewrite)
    for node in reversed(new.nodes):  # a decomposition may compute results that nothing uses
        if node.op == "call_function" and not node.users:
            new.erase_node(node)
    return new


def replacement_for(node: fx.Node, workaround: str | None, device: torch.device) -> Trace | None:
    """Trace what a workaround computes in a node's place. Return None if it doesn't apply to that node."""
    operator: Any = node.target
    if workaround == IN_FLOAT32 and any(info(source).dtype in HALF_TYPES for source in node.all_input_nodes):
        replacement = _traced(node, functools.partial(_in_float32, operator), device)
    elif workaround == DECOMPOSED:
        replacement = _traced(node, functools.partial(_decomposed, operator), device)
        if replacement and operator_of(node) in map(operator_of, filter(is_operator, replacement.graph.nodes)):
            return None
    else:
        return None
    if replacement is None or any("literal" in one.meta for one in replacement.graph.nodes):
        return None
    return replacement if "info" not in node.meta or info(outputs_of(replacement.graph)[0]) == info(node) else None


def _traced(node: fx.Node, function: Callable[..., Any], device: torch.device) -> Trace | None:
    tracer, fakes = Tracer(), {}
    for source in node.all_input_nodes:
        blank = torch.empty(info(source).shape, dtype=info(source).dtype, device="meta")
        fakes[source] = tracer.fake(blank, device if "on_accelerator" in source.meta else torch.device("cpu"))
    args, kwargs = fx.map_arg((node.args, node.kwargs), fakes.__getitem__)
    try:
        return trace(tracer, lambda: tensors_in(function(*args, **kwargs)), list(fakes.values()), ScalarUse(), device)
    except TraceError:
        return None


def _in_float32(operator: Any, *args: Any, **kwargs: Any) -> list[Tensor]:
    def widened(value: Any) -> Any:
        return value.float() if isinstance(value, Tensor) and value.dtype in HALF_TYPES else value

    wide_args, wide_kwargs = fx.node.map_aggregate((args, kwargs), widened)
    pairs = zip(tensors_in(operator(*wide_args, **wide_kwargs)), tensors_in(operator(*args, **kwargs)), strict=True)
    return [wide.to(narrow.dtype) for wide, narrow in pairs]  # the narrow results only give the types


def _decomposed(operator: Any, *args: Any, **kwargs: Any) -> Any:
    if operator is aten.scaled_dot_product_attention.default:  # torch would choose a fused kernel
        return _plain_attention(*args, **kwargs)
    with _Decomposing():
        return operator(*args, **kwargs)


def _plain_attention(
    query: Tensor, key: Tensor, value: Tensor, attn_mask: Any = None, *args: Any, **kwargs: Any
) -> Any:
    if attn_mask is not None and attn_mask.dtype == torch.bool:
        attn_mask = attn_mask.to(query.dtype).log()
    with _Decomposing():
        return aten._scaled_dot_product_attention_math.default(query, key, value, attn_mask, *args, **kwargs)[0]


class _Decomposing(TorchDispatchMode):
    """Replaces each operator by simpler ones, for as long as PyTorch knows how."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func.namespace != "prim":
            with self:
                if (result := _decompositions().get(func, func.decompose)(*args, **kwargs or {})) is not NotImplemented:
                    return result
        return func(*args, **kwargs or {})


@functools.cache
def _decompositions() -> dict[Any, Callable[..., Any]]:
    ours = {operators.dequantize: operators.portable_dequantize, operators.int8_linear: operators.portable_int8_linear}
    return {**core_aten_decompositions(), **get_decompositions(_ALSO_DECOMPOSED), **ours}
