"""Joins the operators between a transformer's linear layers into programs for the C kernel `run_on_rows`.

Those are norms, modulation, RoPE and gates. torch makes a trip to memory for each of them, and a program makes one
for all. A traced graph has no writes in place, so an operator may be moved.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import fx

from sdgraph.runtime.passes import patterns
from sdgraph.runtime.passes.nodes import Info, arguments, aten, calls, find, info, insert, replace
from sdgraph.runtime.passes.plan import Plan
from sdgraph.runtime.targets.cpu.kernels import operators, rows, stored

_FEWEST_VALUES = 1 << 16  # a smaller tensor stays in the cache anyway
_CONVOLUTIONS = (aten.conv2d.default, aten.conv3d.default, operators.winograd_conv, operators.patch_conv)
_WITH_TENSOR = {aten.add.Tensor: "add", aten.sub.Tensor: "subtract", aten.mul.Tensor: "multiply"}
_PREVIOUS = None  # as an operand: the result of the step before


class _Step(NamedTuple):
    operation: str
    a: Any
    b: Any = _PREVIOUS  # an operation with one operand ignores it
    constant: float = 0.0


def fuse_rows(graph: fx.Graph, plan: Plan) -> None:
    """A graph with convolutions is skipped. Its tensors are channels-last, and `fusion.py` joins its operators."""
    if find(graph, *_CONVOLUTIONS):
        return
    steps = {node: found for node in list(graph.nodes) if _suits(node, plan) and (found := _steps_of(node))}
    for last in reversed(steps):
        if not last._erased:
            program, inputs = _assemble(_group_ending_in(last, steps), steps)
            if len(program) > 1 or program[0][0] not in ("add", "subtract", "multiply", "scale", "shift"):
                replace(last, rows.run_on_rows, program, inputs, info(last).shape)


def _suits(node: fx.Node, plan: Plan) -> bool:
    if node.op != "call_function" or "info" not in node.meta or plan.is_constant(node):
        return False
    shape, dtype = info(node)
    is_large = 2 <= len(shape) <= rows.MOST_AXES and math.prod(shape) >= _FEWEST_VALUES
    return dtype == torch.float32 and is_large and shape[-1] % rows.WIDTH_UNIT == 0


def _steps_of(node: Any) -> list[_Step]:
    """The steps that compute a node, or none if a program can't."""
    if norm := patterns.row_norm(node):
        scaling = [_Step("multiply", _PREVIOUS, norm.weight)] if norm.weight else []
        shifting = [_Step("add", _PREVIOUS, norm.bias)] if norm.bias else []
        steps = [
            _Step("layer_norm" if norm.is_centred else "rms_norm", norm.x, norm.x, norm.epsilon),
            *scaling,
            *shifting,
        ]
    elif rotation := patterns.rotate_half(node):
        steps = [_Step("rotate_pairs" if rotation.is_interleaved else "rotate_halves", rotation.x, rotation.x)]
    elif product := patterns.complex_product(node):
        steps = [_Step("multiply_complex", product[0], _as_real_pairs(product[1], node))]
    elif activation := patterns.activation(node):
        steps = [_Step("activate", node.args[0], node.args[0], stored.ACTIVATIONS.index(activation))]
    elif calls(node, *_WITH_TENSOR) and arguments(node).get("alpha", 1) == 1:
        a, b = node.args[:2]
        if isinstance(b, fx.Node):
            steps = [_Step(_WITH_TENSOR[node.target], a, b)]
        else:
            operation = "scale" if node.target is aten.mul.Tensor else "shift"
            steps = [_Step(operation, a, a, -b if node.target is aten.sub.Tensor else b)]
    else:
        return []
    operands = [operand for step in steps for operand in step[1:3] if operand is not _PREVIOUS]
    return steps if all(isinstance(x, fx.Node) and info(x).dtype.is_floating_point for x in operands) else []


def _as_real_pairs(factors: fx.Node, before: fx.Node) -> fx.Node:
    *leading, count = info(factors).shape
    pairs = insert(before, aten.view_as_real.default, factors, like=Info((*leading, count, 2), torch.float32))
    return insert(before, aten.flatten.using_ints, pairs, -2, like=Info((*leading, 2 * count), torch.float32))


def _group_ending_in(last: fx.Node, steps: dict[fx.Node, list[_Step]]) -> list[fx.Node]:
    """The nodes of one program, in order. Only the last one's value is needed outside the program."""
    group, covered = [last], _covered_by(last, steps[last])
    size = 3 * len(steps[last])  # at most this many registers: each step has a result, and two operands
    for node in reversed(steps):
        is_operand = any(node in step[1:3] for member in group for step in steps[member])
        if is_operand and info(node) == info(last) and covered.issuperset(node.users):
            if (size := size + len(steps[node]) + len(_operands(steps[node]))) > rows.MOST_REGISTERS:
                break
            group.insert(0, node)
            covered |= _covered_by(node, steps[node])
    return group


def _operands(steps: list[_Step]) -> set[fx.Node]:
    return {operand for step in steps for operand in step[1:3] if operand is not _PREVIOUS}


def _covered_by(node: fx.Node, steps: list[_Step]) -> set[fx.Node]:
    """The nodes that these steps replace: this one, and for a norm that is written out, its intermediate results."""
    covered, pending, operands = {node}, list(node.all_input_nodes), _operands(steps)
    while pending:
        inner = pending.pop()
        if inner not in operands and inner not in covered and covered.issuperset(inner.users):
            covered.add(inner)
            pending += inner.all_input_nodes
    return covered


def _assemble(group: list[fx.Node], steps: dict[fx.Node, list[_Step]]) -> tuple[tuple[Any, ...], list[fx.Node]]:
    operands = (x for node in group for step in steps[node] for x in step[1:3] if x is not _PREVIOUS and x not in group)
    numbers = {node: number for number, node in enumerate(dict.fromkeys(operands))}
    inputs, program = list(map(_before_widening, numbers)), list[rows.Instruction]()
    for node in group:
        for operation, a, b, constant in steps[node]:
            previous = len(inputs) + len(program) - 1
            program.append((operation, numbers.get(a, previous), numbers.get(b, previous), float(constant)))
        numbers[node] = len(inputs) + len(program) - 1
    return tuple(program), inputs


def _before_widening(node: Any) -> fx.Node:
    """The kernel reads bfloat16 itself. Its wrapper casts any other type to float32."""
    is_widened = calls(node, aten.to.dtype) and info(node).dtype == torch.float32
    return node.args[0] if is_widened and info(node.args[0]).dtype == torch.bfloat16 else node
