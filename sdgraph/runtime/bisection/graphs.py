"""Describes the nodes of a traced graph, cuts subgraphs out of it, and runs them one operator at a time."""

import math
import operator
from collections.abc import Callable, Collection, Iterable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, fx

from sdgraph.runtime.guards.scalars import ScalarUse
from sdgraph.runtime.guards.subclasses import as_plain
from sdgraph.runtime.passes.nodes import Info, aten, calls, info
from sdgraph.runtime.passes.simplify import returns_its_input
from sdgraph.runtime.trace.tracing import Trace

# The passes turn these into `reshape`, which also works on a tensor whose strides differ from the trace's.
_VIEWS = (aten.view.default, aten._unsafe_view.default)


def target_of(node: fx.Node) -> Any:
    return aten.reshape.default if node.target in _VIEWS else node.target


def operator_of(node: fx.Node) -> str:
    return str(target_of(node).overloadpacket)


def module_of(node: fx.Node, block_path: str) -> str:
    """The path of the submodule that calls a node's operator. `block_path` is "" unless the graph is a block's."""
    return ".".join(filter(None, (block_path, node.meta.get("module"))))


def operands_of(node: fx.Node, with_sizes: bool = True) -> str:
    """Describe a node's arguments, as in `float16[2, 320, 64, 64], 32`. Without sizes, that is `float16[4-D], 32`."""

    def describe(value: Any) -> str:
        if isinstance(value, (list, tuple)):
            return f"[{', '.join(map(describe, value))}]"
        if not isinstance(value, fx.Node):
            return str(value)
        shape, dtype = info(value)
        return str(dtype).removeprefix("torch.") + (str(list(shape)) if with_sizes else f"[{len(shape)}-D]")

    return ", ".join([*map(describe, node.args), *(f"{name}={describe(x)}" for name, x in node.kwargs.items())])


class Patterns(NamedTuple):
    """Three descriptions that fit a node, from narrow to wide. A fault's workaround applies to one of them."""

    exact: str  # the operator, its settings and its tensors' types and shapes
    any_shape: str
    any_call: str  # the operator alone


def patterns_of(node: fx.Node) -> Patterns:
    name = operator_of(node)
    return Patterns(f"{name}({operands_of(node)})", f"{name}({operands_of(node, with_sizes=False)})", name)


def is_operator(node: fx.Node) -> bool:
    """False for a placeholder, the output, and a `getitem` that picks one of an operator's results."""
    return isinstance(node.target, torch._ops.OpOverload)


def suspects_in(graph: fx.Graph) -> list[fx.Node]:
    """The operators that reach a backend. The passes remove those that only return their input."""
    return [node for node in graph.nodes if is_operator(node) and not returns_its_input(node)]


def with_producers(nodes: Iterable[fx.Node]) -> list[fx.Node]:
    """Add the operators that compute these nodes' operands, and any views in between. Compilers fuse such pairs."""
    found = set(nodes)
    pending = [source for node in found for source in node.all_input_nodes]
    while pending:
        if (node := pending.pop()).op == "call_function" and node not in found:
            found.add(node)
            if not is_operator(node) or target_of(node).is_view or returns_its_input(node):
                pending += node.all_input_nodes
    return sorted(filter(is_operator, found))


class Subgraph(NamedTuple):
    trace: Trace
    inputs: list[fx.Node]  # for each input of the trace, the node of the original graph that it stands for
    outputs: list[fx.Node]  # likewise for each output


def extract(whole: Trace, operators: Collection[fx.Node]) -> Subgraph:
    """Make a trace of these operators. Its outputs are their values that the rest of the graph uses."""
    results = [user for node in operators for user in node.users if calls(user, operator.getitem)]
    nodes = sorted(inside := {*operators, *results})
    graph, copies, inputs = fx.Graph(), dict[fx.Node, fx.Node](), list[fx.Node]()
    for source in sorted({source for node in nodes for source in node.all_input_nodes} - inside):
        copies[source] = placeholder = graph.placeholder(f"p{len(copies)}")
        placeholder.meta = dict(source.meta)
        if not ("weight" in source.meta or "literal" in source.meta):
            placeholder.meta["input"] = len(inputs)
            inputs.append(source)
    for node in nodes:
        copies[node] = graph.node_copy(node, copies.__getitem__)
    outputs = [node for node in nodes if "info" in node.meta and not inside.issuperset(node.users)]
    graph.output(tuple(copies[node] for node in outputs))
    known_strides = dict(zip(outputs_of(whole.graph), whole.output_strides, strict=True))
    strides = [known_strides.get(node) or torch.empty(info(node).shape, device="meta").stride() for node in outputs]
    return Subgraph(Trace(graph, whole.literals, strides, ScalarUse()), inputs, outputs)


def outputs_of(graph: fx.Graph) -> tuple[fx.Node, ...]:
    return next(iter(reversed(graph.nodes))).args[0]


def evaluate(
    trace: Trace,
    wanted: Sequence[fx.Node],
    inputs: Sequence[Tensor],
    weights: Sequence[Tensor],
    device: torch.device | None = None,
) -> list[Tensor]:
    """Compute some nodes of a trace eagerly. With a `device`, all of the work is moved there."""
    needed = set(wanted)
    for node in reversed(trace.graph.nodes):
        needed.update(node.all_input_nodes if node in needed else ())
    nodes, values = sorted(needed), dict[fx.Node, Any]()
    last_users = {source: node for node in nodes for source in node.all_input_nodes if source not in wanted}
    tensors = {"input": inputs, "weight": weights, "literal": trace.literals}

    def value_of(argument: Any) -> Any:
        if isinstance(argument, fx.Node) and argument.op == "placeholder":
            role = next(role for role in tensors if role in argument.meta)
            return as_plain(tensors[role][argument.meta[role]]).to(device)
        if isinstance(argument, fx.Node):
            return values[argument]
        return device if device and isinstance(argument, torch.device) else argument

    for node in (node for node in nodes if node.op == "call_function"):
        args, kwargs = fx.node.map_aggregate((node.args, node.kwargs), value_of)
        values[node] = target_of(node)(*args, **kwargs)
        for source in (source for source in node.all_input_nodes if last_users.get(source) is node):
            values.pop(source, None)
    return list(map(value_of, wanted))


def random_like(like: Info, is_weight: bool, generator: torch.Generator) -> Tensor:
    """A CPU tensor with plausible values. Integers are 0, since they may be indices."""
    if not (like.dtype.is_floating_point or like.dtype.is_complex):
        return torch.full(like.shape, like.dtype == torch.bool, dtype=like.dtype)
    scale = max(math.prod(like.shape[1:]), 1) ** -0.5 if is_weight else 1.0
    return torch.randn(like.shape, generator=generator).mul_(scale).to(like.dtype)


def copy_of(graph: fx.Graph, rewrite: Callable[[fx.Node, fx.Graph, dict[fx.Node, Any]], Any]) -> fx.Graph:
    """Copy a graph. `rewrite` gets each node, the new graph and the copies so far, and returns the node's copy."""
    new, copies = fx.Graph(), dict[fx.Node, Any]()
    for node in graph.nodes:
        if calls(node, operator.getitem) and isinstance(results := copies[node.args[0]], list):
            copies[node] = results[node.args[1]]  # `rewrite` has returned one node for each of an operator's results
        else:
            copies[node] = rewrite(node, new, copies)
    return new
