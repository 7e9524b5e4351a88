"""Bisects a graph in a process that has loaded no model, on random weights. It is used after a crash or a hang."""

import functools
from collections.abc import Sequence

import torch
from torch import fx, nn

from sdgraph.host.disk_cache import digest
from sdgraph.reporting.events import BuildStarted
from sdgraph.reporting.faults import BisectionResult, Failure
from sdgraph.runtime.engine import Engine
from sdgraph.runtime.guards.scalars import ScalarUse
from sdgraph.runtime.module import WrapOptions, WrappedModule
from sdgraph.runtime.passes.nodes import info
from sdgraph.runtime.signature import Call
from sdgraph.runtime.specialization import Specialization
from sdgraph.runtime.trace import storage
from sdgraph.runtime.trace.tracing import Trace

from . import reproducer
from .graphs import outputs_of, random_like
from .search import Search
from .trials import Trials


def bisect(engine: Engine, build: BuildStarted, seconds: float, outcomes: Sequence[Failure | None]) -> BisectionResult:
    """Find and remember the faults of the build that didn't finish. `outcomes` are those of the trials so far."""
    device, graph = engine.device, storage.graph_from_json(build.graph)
    known, key = engine.known_faults(build.backend, device), digest(build.graph)
    if earlier := known.unsolved(key):
        return earlier
    stage = _stage_with_random_weights(engine, graph, build.stage)
    stage.must_be_exact, stage.backend_name = build.must_be_exact, build.backend
    strides = [torch.empty(info(node).shape, device="meta").stride() for node in outputs_of(graph)]
    trace, backend = Trace(graph, [], strides, ScalarUse()), engine.backend(build.backend, device)
    trials = Trials(stage, backend, trace, seconds, engine.events.send, earlier_outcomes=outcomes)
    write = functools.partial(reproducer.write, device, build.backend)
    result = Search(trials, known.faults, build.path, write).run()
    known.add(result, key)
    return result


def _stage_with_random_weights(engine: Engine, graph: fx.Graph, name: str) -> Specialization:
    """Make a module that holds a tensor for each of the graph's weights and literals, and point the graph at those.

    Weights of the same shape and type share one tensor, so that even a large model needs little memory.
    """
    device, generator = engine.device, torch.Generator().manual_seed(0)
    placeholders = [node for node in graph.nodes if "weight" in node.meta or "literal" in node.meta]
    forms = {
        node: (info(node), "on_accelerator" in node.meta or device.placement.traces_on_host) for node in placeholders
    }
    tensors = {
        (like, is_on_device): random_like(like, True, generator).to(device.weight_device if is_on_device else "cpu")
        for like, is_on_device in dict.fromkeys(forms.values())
    }
    holder = nn.Module().eval()
    for index, tensor in enumerate(tensors.values()):
        holder.register_buffer(f"weight{index}", tensor)
    module = WrappedModule(holder, name, WrapOptions(is_private=True), device, engine.store_for(device), engine.phases)
    module.changes.poll(thorough=True)
    indices = {id(tensor): index for index, tensor in enumerate(module.tensors)}
    for node, form in forms.items():
        node.meta = {key: value for key, value in node.meta.items() if key not in ("literal", "shared")}
        node.meta["weight"] = indices[id(tensors[form])]
    return Specialization(module, Call((), {}, device.weight_device.type), engine.disk, may_trace=True)
