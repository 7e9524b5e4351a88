"""A cancellation stops a network between two of its layers, and the network's graph stays usable."""

import signal

import pytest
import torch
from torch import nn

import sdgraph
from sdgraph.workers.cancelling import Cancelled, Canceller

_layer_calls, _on_layer = [], []


@torch.library.custom_op("sdgraph_tests::counted", mutates_args=())
def counted(x: torch.Tensor) -> torch.Tensor:
    _layer_calls.append(x)
    while _on_layer:
        _on_layer.pop()()
    return x + 1


counted.register_fake(torch.empty_like)


class Layer(nn.Module):
    def forward(self, x):
        return torch.ops.sdgraph_tests.counted(x)


@pytest.fixture
def canceller():
    handler = signal.getsignal(signal.SIGINT)
    yield Canceller()
    signal.signal(signal.SIGINT, handler)


@torch.no_grad()
@pytest.mark.parametrize("backend, is_warm", [("eager", True), ("fx", True), ("fx", False)])
def test_a_call_stops_at_its_next_layer(canceller, backend, is_warm):
    runner, x = sdgraph.GraphRunner(device="cpu", backend=backend), torch.zeros(2)
    network = runner.wrap(nn.Sequential(*(Layer() for _ in range(5))).eval())
    if is_warm:
        network(x)
    _layer_calls.clear()
    _on_layer.append(lambda: canceller.cancel(1))
    with pytest.raises(Cancelled), canceller.watching(1):
        network(x)
    assert len(_layer_calls) == 1
    with canceller.watching(2):
        canceller.cancel(1)  # a late one, for the earlier call
        assert network(x).tolist() == network(x).tolist() == [5, 5]
    [stage] = runner.report()["stages"]
    assert (stage["backend"], stage["captures"], runner.report()["fallbacks"]) == (backend, backend == "fx", [])
