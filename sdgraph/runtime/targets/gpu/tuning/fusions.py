"""Replaces sequences of operators with Triton kernels, where those prove faster."""

from __future__ import annotations

import operator
from typing import Any

import torch
from torch import fx

from sdgraph.runtime.passes import patterns
from sdgraph.runtime.passes.nodes import arguments, aten, find, forward, has_type, info, insert, replace
from sdgraph.runtime.passes.plan import Plan
from sdgraph.runtime.targets.gpu.kernels import operators

from .tuner import TORCH, Candidate, Problem, Tuner, operand

_TYPES = (torch.float16, torch.bfloat16, torch.float32)


def is_tunable(plan: Plan, node: fx.Node, *inputs: Any) -> bool:
    return info(node).dtype in _TYPES and has_type(info(node).dtype, node, *inputs) and not plan.is_constant(node)


def _against_torch(operation: str, kernel: Any, *given: Any) -> Problem:
    return Problem(operation, given, {TORCH: Candidate(kernel.plain), "triton": Candidate(kernel, is_triton=True)})


def find_group_norms(graph: fx.Graph, plan: Plan) -> list[patterns.GroupNorm]:
    found = map(patterns.group_norm, find(graph, aten.group_norm.default))
    return [norm for norm in found if is_tunable(plan, norm.last, norm.x, norm.weight, norm.bias)]


def _group_norm_for_next_conv(*given: Any) -> Any:
    """torch's result is channels-first on a card, and the next layer pays for turning it back."""
    return operators.plain_group_norm(*given).movedim(1, -1).contiguous().movedim(-1, 1)


def group_norm_problem(norm: patterns.GroupNorm, is_channels_last: bool) -> Problem:
    candidates = {TORCH: Candidate(_group_norm_for_next_conv if is_channels_last else operators.plain_group_norm)}
    if is_channels_last and info(norm.x).shape[1] // norm.groups <= operators.WIDEST_ROW:
        candidates["triton, whole groups"] = Candidate(operators.whole_group_norm, is_triton=True)
        candidates["triton, split groups"] = Candidate(operators.split_group_norm, is_triton=True)
    given = operand(norm.x, is_channels_last), norm.groups, operand(norm.weight), operand(norm.bias)
    return Problem("group norm + SiLU" if norm.activated else "group norm", (*given, 1e-5, norm.activated), candidates)


def fuse_group_norms(graph: fx.Graph, plan: Plan, tuner: Tuner) -> None:
    for node in find(graph, aten.group_norm.default):
        norm = patterns.group_norm(node)  # read it now, since an earlier round may have replaced its input
        is_plain = is_tunable(plan, norm.last, norm.x, norm.weight, norm.bias)
        if is_plain and (kernel := tuner.winner(group_norm_problem(norm, is_channels_last=True))):
            replace(norm.last, kernel, norm.x, norm.groups, norm.weight, norm.bias, norm.epsilon, norm.activated)


def fuse_gates(graph: fx.Graph, plan: Plan, tuner: Tuner) -> None:
    for product in find(graph, aten.mul.Tensor):
        x = patterns.geglu_input(product)
        is_plain = x and is_tunable(plan, product, x)
        if is_plain and (kernel := tuner.winner(_against_torch("GEGLU", operators.geglu, operand(x)))):
            replace(product, kernel, x)


def fuse_layer_norms(graph: fx.Graph, plan: Plan, tuner: Tuner) -> None:
    for norm in find(graph, aten.layer_norm.default):
        named = arguments(norm)
        total, weight, bias = named["input"], named["weight"], named["bias"]
        # The kernel runs where the sum does, and only a weight is sure to exist by then.
        has_weights = all(node is None or node.op == "placeholder" for node in (weight, bias))
        is_by_rows = len(named["normalized_shape"]) == 1 and info(norm).shape[-1] <= operators.WIDEST_ROW
        if not (has_weights and is_by_rows and (sides := patterns.terms(total))):
            continue
        if any(info(side) != info(total) for side in sides) or not is_tunable(plan, norm, total, weight, bias):
            continue
        given = map(operand, (*sides, weight, bias))
        if kernel := tuner.winner(_against_torch("residual + layer norm", operators.add_layer_norm, *given, 1e-5)):
            with graph.inserting_before(total):
                pair = graph.call_function(kernel, (*sides, weight, bias, named["eps"]))
            summed, normed = (insert(total, operator.getitem, pair, index, like=info(total)) for index in (0, 1))
            total.replace_all_uses_with(summed)
            forward(norm, normed)
            graph.erase_node(total)
            if not summed._erased and not summed.users:
                graph.erase_node(summed)


def fuse_conv_sums(graph: fx.Graph, plan: Plan, tuner: Tuner) -> None:
    """cuDNN and MIOpen add a bias in a kernel of its own, which may as well add what follows."""
    for conv in find(graph, aten.conv2d.default):
        named = arguments(conv)
        if len(info(conv).shape) != 4 or not is_tunable(plan, conv, named["bias"]):
            continue
        last, terms = _following_sums(conv)
        bias, sample_bias, residual = named["bias"], terms.get("sample_bias"), terms.get("residual")
        if bias is None and not terms:
            continue
        given = operand(conv, True), operand(bias), operand(sample_bias), operand(residual, True)
        if kernel := tuner.winner(_against_torch("sums after a convolution", operators.conv_sums, *given)):
            bare = insert(conv, aten.conv2d.default, *(named | {"bias": None}).values(), like=info(conv))
            replace(last, kernel, bare, bias, sample_bias, residual)


def _following_sums(conv: fx.Node) -> tuple[fx.Node, dict[str, fx.Node]]:
    last, terms = conv, dict[str, fx.Node]()
    while len(last.users) == 1 and (sides := patterns.terms(total := next(iter(last.users)))):
        other = sides[sides[0] is last]
        role = patterns.role_of_term(last, other)
        if role is None or role in terms:
            break
        last, terms[role] = total, other
    return last, terms
