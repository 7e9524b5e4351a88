"""Chooses among what torch's libraries offer: layouts, convolution algorithms and attention kernels."""

import functools
import math
from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, fx
from torch.backends import cuda

from sdgraph.runtime.passes.nodes import arguments, aten, find, info, replace
from sdgraph.runtime.passes.plan import Plan, is_random
from sdgraph.runtime.targets.gpu.kernels import operators

from .fusions import find_group_norms, group_norm_problem, is_tunable
from .tuner import TORCH, Candidate, Operand, Problem, Tuner, operand

_SHAPES_FOR_LAYOUT = 4  # the heaviest of each kind stand for the rest
_ATTENTION = {
    "flash": (operators.flash_attention, cuda.can_use_flash_attention),
    "memory-efficient": (operators.efficient_attention, cuda.can_use_efficient_attention),
    "cuDNN": (operators.cudnn_attention, cuda.can_use_cudnn_attention),
}


def _convs(graph: fx.Graph, plan: Plan) -> list[fx.Node]:
    """The heaviest first, since the time to tune may run out."""
    found = [conv for conv in find(graph, aten.conv2d.default) if len(info(conv).shape) == 4]
    plain = [conv for conv in found if is_tunable(plan, conv, *conv.all_input_nodes)]
    return sorted(plain, key=_multiplications, reverse=True)


def _multiplications(conv: fx.Node) -> int:
    return math.prod(info(conv).shape) * math.prod(info(conv.args[1]).shape[1:])


def _conv_problem(conv: fx.Node, is_channels_last: bool, others: dict[str, Candidate]) -> Problem:
    x, weight, bias, *geometry = arguments(conv).values()
    given = operand(x, is_channels_last), operand(weight, is_channels_last), operand(bias), *geometry
    return Problem("convolution", given, {TORCH: Candidate(torch.conv2d), **others})


def layout_seconds(graph: fx.Graph, plan: Plan, tuner: Tuner, is_channels_last: bool) -> float | None:
    """What the convolutions and group norms would take in this layout; None if there are none, or it isn't known."""
    convs = [(_conv_problem(conv, is_channels_last, {}), _multiplications(conv)) for conv in _convs(graph, plan)]
    if not convs:
        return None
    found = find_group_norms(graph, plan)
    norms = [(group_norm_problem(norm, is_channels_last), info(norm.x).nbytes) for norm in found]
    estimates = [_estimate(layers, tuner) for layers in (convs, norms) if layers]
    return None if None in estimates else sum(filter(None, estimates))


def _estimate(layers: list[tuple[Problem, int]], tuner: Tuner) -> float | None:
    problems, uses = {problem.key: problem for problem, _ in layers}, Counter(problem.key for problem, _ in layers)
    work: Counter[str] = Counter()
    for problem, amount in layers:
        work[problem.key] += amount
    heaviest = dict(work.most_common(_SHAPES_FOR_LAYOUT))
    times = {key: tuner.times(problems[key]) for key in heaviest}
    if not all(TORCH in candidates for candidates in times.values()):
        return None
    seconds = sum(uses[key] * min(candidates.values()) for key, candidates in times.items())
    return seconds * work.total() / sum(heaviest.values())


def choose_pointwise_convs(graph: fx.Graph, plan: Plan, tuner: Tuner) -> None:
    for conv in _convs(graph, plan):
        named = arguments(conv)
        is_dense = named["groups"] == 1 and set(named["stride"]) == {1} and set(named["padding"]) == {0}
        if is_dense and info(named["weight"]).shape[2:] == (1, 1):
            _choose_conv(conv, tuner, True, {"matrix product": Candidate(operators.pointwise_conv)})


def choose_conv_algorithms(graph: fx.Graph, plan: Plan, tuner: Tuner, is_channels_last: bool) -> None:
    for conv in _convs(graph, plan):
        _choose_conv(conv, tuner, is_channels_last, {"cuDNN's search": Candidate(operators.searched_conv)})


def _choose_conv(conv: fx.Node, tuner: Tuner, is_channels_last: bool, others: dict[str, Candidate]) -> None:
    if candidate := tuner.winner(_conv_problem(conv, is_channels_last, others)):
        replace(conv, candidate, *arguments(conv).values())


def choose_attention(graph: fx.Graph, plan: Plan, tuner: Tuner) -> None:
    others = {name: Candidate(run, suits=functools.partial(_suits, test)) for name, (run, test) in _ATTENTION.items()}
    candidates = {TORCH: Candidate(operators.plain_attention), **others}
    for node in find(graph, aten.scaled_dot_product_attention.default):
        named = arguments(node)
        parts = [named[name] for name in ("query", "key", "value")]
        query, key, value = (info(part).shape for part in parts)
        is_plain = named["attn_mask"] is None and not named["is_causal"] and not is_random(node)
        # torch pads other head sizes before it calls a kernel.
        is_even = len(query) == 4 and key == value and key[:2] == query[:2] and query[3] % 8 == 0
        if is_plain and is_even and is_tunable(plan, node, *parts):
            given = [Operand(*info(part), (0, 2, 1, 3)) for part in parts]
            if candidate := tuner.winner(Problem("attention", (*given, None), candidates)):
                replace(node, candidate, *parts, named["scale"])


def _suits(can_use: Callable[[Any], bool], query: Tensor, key: Tensor, value: Tensor, scale: None) -> bool:
    return query.is_cuda and can_use(cuda.SDPAParams(query, key, value, None, 0.0, False, False))
