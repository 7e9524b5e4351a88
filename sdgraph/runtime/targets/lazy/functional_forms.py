"""Calls norms, GELU and attention by their `torch.nn.functional` names, which is how tt-xla finds them."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import fx
from torch.nn import functional

from sdgraph.runtime.graph.nodes import arguments, aten, find, replace
from sdgraph.runtime.graph.plan import Plan

# Each operator's function, the arguments that it takes by position, and those by name.
_FORMS: dict[Any, tuple[Callable[..., Any], tuple[str, ...], tuple[str, ...]]] = {
    aten.group_norm.default: (functional.group_norm, ("input", "num_groups", "weight", "bias", "eps"), ()),
    aten.layer_norm.default: (functional.layer_norm, ("input", "normalized_shape", "weight", "bias", "eps"), ()),
    aten.gelu.default: (functional.gelu, ("self",), ("approximate",)),
    aten.scaled_dot_product_attention.default: (
        functional.scaled_dot_product_attention,
        ("query", "key", "value"),
        ("attn_mask", "dropout_p", "is_causal", "scale", "enable_gqa"),
    ),
}


def functional_forms(graph: fx.Graph, plan: Plan) -> None:
    for node in find(graph, *_FORMS):
        function, by_position, by_name = _FORMS[node.target]
        call = arguments(node)
        replace(node, function, *(call[name] for name in by_position), **{name: call[name] for name in by_name})
