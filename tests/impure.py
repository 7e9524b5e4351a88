"""Small modules made of traits, most of them impure, and the things that a user may do to one between calls."""

import collections
import dataclasses
import functools
import itertools
import random
import types

import numpy as np
import torch
from torch import nn


@dataclasses.dataclass(slots=True)
class Slotted:
    count: int = 0


def make_net(traits):
    """Each has its own class, closure and Python module, so that twins share nothing."""
    settings, total = types.ModuleType("settings"), 0
    settings.calls, settings.shift = 0, 0.5

    def bump():
        nonlocal total
        total += 1
        return total

    class Net(nn.Module):
        calls, gain = 0, 1.0

        def __init__(self):
            super().__init__()
            self.layer, self.norm, self.drop = nn.Linear(4, 4), nn.BatchNorm1d(4), nn.Dropout()
            self.register_buffer("kept", torch.zeros(4))
            self.count, self.decay, self.factor, self.last, self.lazy = 0, 1.0, 2.0, None, None
            self.log, self.table, self.window = [], {}, collections.deque(maxlen=2)
            self.slotted, self.array, self.flags = Slotted(), np.zeros(2), {"a": True}
            self.generator, self.dice, self.ticks = (
                torch.Generator().manual_seed(1),
                random.Random(1),
                itertools.count(),
            )
            self.bump, self.traits = bump, [TRAITS[name] for name in traits]

        def forward(self, x, box, scale=1.0):
            y = self.drop(self.norm(self.layer(x))) * self.factor * self.gain + settings.shift + self.array[0]
            for trait in self.traits:
                y = y + trait(self, y, types.SimpleNamespace(x=x, box=box, scale=scale, settings=settings))
            return y * scale + len(next(iter(self.flags))), settings.calls

        def state(self):
            own = {name: value for name, value in vars(self).items() if name in STATE}
            hidden = (self.generator.get_state(), self.dice.getstate()[1][-1], repr(self.ticks))
            return own, self.state_dict(), self.slotted.count, self.array, hidden, total, settings.calls, Net.calls

    torch.manual_seed(0)
    return Net().eval(), settings


STATE = ("count", "decay", "last", "lazy", "log", "table", "window", "added")


def _store(owner, name, value):
    setattr(owner, name, value)
    return value


def _keeps_last(net, y, call):
    before, net.last = net.last, y.mean(0)
    return 0 if before is None else before


def _fills_once(net, y, call):
    if net.lazy is None:
        net.lazy = torch.arange(4.0)
    return net.lazy


def _stores_in_argument(net, y, call):
    before, call.box["cache"][0] = call.box["cache"][0], y.mean(0)
    return before


def _writes_to_array(net, y, call):
    net.array[1] += 1
    return net.array[1]


REPLAYABLE = {
    "nothing": lambda net, y, call: y.sin(),
    "branches on a strength": lambda net, y, call: y * call.scale if call.scale > 0.6 else -y,
    "writes to its own result": lambda net, y, call: y[:, 1:].mul_(2).sum(),
    "decays a float": lambda net, y, call: _store(net, "decay", net.decay * 0.9),
    "fills a cache once": _fills_once,
    "fills a cache for each shape": lambda net, y, call: net.table.setdefault(len(y), torch.ones(len(y), 1)),
    "stores into an argument": _stores_in_argument,
    "adds a key to an argument": lambda net, y, call: call.box.update(seen=y.sum()) or 0,
}
TRAITS = REPLAYABLE | {
    "counts": lambda net, y, call: _store(net, "count", net.count + 1),
    "counts on some shapes": lambda net, y, call: _store(net, "count", net.count + len(y) % 2),
    "counts in a closure": lambda net, y, call: net.bump(),
    "counts in its class": lambda net, y, call: _store(type(net), "calls", net.calls + 1),
    "counts in a Python module": lambda net, y, call: _store(call.settings, "calls", call.settings.calls + 1),
    "counts in a slot": lambda net, y, call: _store(net.slotted, "count", net.slotted.count + 1),
    "counts with an iterator": lambda net, y, call: next(net.ticks),
    "keeps its last result": _keeps_last,
    "keeps a new attribute": lambda net, y, call: _store(net, "added", y * 2),
    "collects": lambda net, y, call: net.log.append(y) or len(net.log),
    "collects a window": lambda net, y, call: net.window.append(y.sum()) or sum(net.window),
    "collects values": lambda net, y, call: net.log.append(y.sum().item()) or 0,
    "writes to a buffer": lambda net, y, call: net.kept.add_(y.mean(0)),
    "writes to a buffer through data": lambda net, y, call: net.kept.data.add_(1),
    "writes to an array": _writes_to_array,
    "writes to its input": lambda net, y, call: call.x.mul_(0.5),
    "writes to a tensor in an argument": lambda net, y, call: call.box["cache"][1].add_(1),
    "draws noise": lambda net, y, call: torch.randn_like(y),
    "draws from its generator": lambda net, y, call: torch.rand(4, generator=net.generator),
    "throws dice": lambda net, y, call: net.dice.random(),
    "branches on data": lambda net, y, call: y if y.sum() > 0 else -y,
}


def _collect(net, layer, inputs, output):
    net.log.append(output.mean())


CHANGES = {
    "weight": lambda net, settings: net.layer.weight.mul_(-1.1),
    "float": lambda net, settings: setattr(net, "factor", net.factor + 0.25),
    "class attribute": lambda net, settings: setattr(type(net), "gain", net.gain * 1.5),
    "module variable": lambda net, settings: setattr(settings, "shift", settings.shift + 1),
    "array": lambda net, settings: net.array.__setitem__(0, net.array[0] + 1),
    "key": lambda net, settings: net.flags.update({net.flags.popitem()[0] + "a": True}),
    "train": lambda net, settings: net.train(),
    "eval": lambda net, settings: net.eval(),
    "hook": lambda net, settings: net.layer.register_forward_hook(functools.partial(_collect, net)),
    "no hooks": lambda net, settings: net.layer._forward_hooks.clear(),
    "reset": lambda net, settings: (
        net.log.clear(),
        net.table.clear(),
        vars(net).update(count=0, last=None, lazy=None),
    ),
}
