"""Computes a repeated expression once, such as the SiLU of the time embedding in every block."""

from __future__ import annotations

from torch import fx

from .nodes import info
from .plan import Plan, is_random

_LARGEST_BYTES = 1 << 16  # sharing a large value would keep it alive for longer


def deduplicate(graph: fx.Graph, plan: Plan) -> None:
    seen: dict[str, fx.Node] = {}
    for node in list(graph.nodes):
        if node.op == "call_function" and "info" in node.meta and info(node).nbytes <= _LARGEST_BYTES:
            first = node if is_random(node) else seen.setdefault(repr((node.target, node.args, node.kwargs)), node)
            if first is not node:
                node.replace_all_uses_with(first)
                graph.erase_node(node)
