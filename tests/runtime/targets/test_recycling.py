"""The reuse of large activations. The threshold is lowered, so that small tensors count as large."""

import gc
import weakref

import pytest
import torch
from torch import nn

import sdgraph
from sdgraph.runtime.targets.cpu import backend
from sdgraph.runtime.targets.cpu.kernels import operators


@pytest.fixture
def blocks(monkeypatch):
    """A weak reference to each block that is allocated."""
    made, allocate = [], operators._allocate

    def counted(*shape):
        tensor = allocate(*shape)
        if operators.idle_blocks.get() is not None and tensor.numel() >= operators._SMALLEST_RECYCLED:
            made.append(weakref.ref(tensor.untyped_storage()))
        return tensor

    monkeypatch.setattr(operators, "_allocate", counted)
    monkeypatch.setattr(operators, "_SMALLEST_RECYCLED", 1000)
    monkeypatch.setattr(backend.Recycler, "_shared", weakref.WeakValueDictionary())
    monkeypatch.setattr(backend, "_LARGEST_TAPE_BYTES", 0)
    with torch.no_grad():
        yield made


def chain():
    module = nn.Sequential(*(nn.Linear(64, 64) for _ in range(8))).eval()
    runner = sdgraph.GraphRunner("cpu", strict=True)
    return module, runner.wrap(module), runner


def alive(blocks):
    gc.collect()
    return sum(block() is not None for block in blocks)


def test_two_blocks_serve_every_layer_and_call_and_results_are_the_callers(blocks):
    module, wrapped, runner = chain()
    inputs = [torch.randn(rows, 64) for rows in (40, 40, 30, 40)]
    torch.testing.assert_close([wrapped(x) for x in inputs], [module(x) for x in inputs])
    assert len(blocks) == alive(blocks) == 2
    assert {stage["backend"] for stage in runner.report()["stages"]} == {"fx"}


def test_a_block_is_not_reused_while_a_view_of_it_lives(blocks):
    def graph():
        view = operators.empty(2000).fill_(1)[5:].t()
        operators.empty(2000).fill_(2)
        return [view]

    assert backend.Recycler(graph, lambda nbytes: True)()[0].eq(1).all() and len(blocks) == 2


def test_blocks_that_are_too_small_are_freed(blocks):
    _, wrapped, _ = chain()
    wrapped(torch.randn(20, 64))
    wrapped(torch.randn(40, 64))
    assert (len(blocks), alive(blocks)) == (4, 2)


def test_nothing_is_kept_where_memory_is_short(blocks, monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.device.host_memory", lambda: (100_000, 1 << 30))
    _, wrapped, _ = chain()
    wrapped(torch.randn(40, 64))
    assert (len(blocks), alive(blocks)) == (2, 0)


def test_dropping_the_graphs_frees_the_blocks(blocks):
    _, wrapped, runner = chain()
    wrapped(torch.randn(40, 64))
    assert alive(blocks) == 2
    runner._engine.limit_prepacking(0)
    assert alive(blocks) == 0
