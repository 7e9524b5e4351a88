"""A streamed block keeps what it writes to its own tensors."""

import copy

import torch
from torch import nn

from sdgraph.runtime.streaming import stream_blocks
from sdgraph.runtime.targets.cpu.device import CpuDevice


class Counting(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(4, 4)
        self.register_buffer("written", torch.zeros(4))
        self.register_buffer("assigned", torch.zeros(4))

    def forward(self, x):
        self.written.add_(1)
        self.assigned = self.assigned + 2
        return self.layer(x) + self.written + self.assigned


@torch.no_grad()
def test_writes_and_assignments_to_buffers_survive():
    twin = copy.deepcopy(model := nn.Sequential(*(Counting() for _ in range(3))))
    stream_blocks(list(model), CpuDevice(), repeats=True).install()
    for x in torch.randn(3, 4):
        assert torch.equal(model(x), twin(x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict())
