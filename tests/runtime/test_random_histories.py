"""A model-based test: whatever happens to a wrapped module, it answers as a twin that sdgraph has never touched."""

import contextlib
import copy
import os
import random
import signal
import sys
import threading
import time

import peft
import pytest
import torch
from torch import nn

import sdgraph
from tests import doubles

WIDTH = 192
PACKAGE = os.path.dirname(sdgraph.__file__)


def network():
    layers = [nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH), nn.SiLU(), nn.Linear(WIDTH, 48), nn.Linear(48, 48)]
    return nn.Sequential(*layers).eval()


def base(net, dice):
    layer = net[dice.choice([0, 3, 4])]
    return getattr(layer, "base_layer", layer)


def lora_layers(net):
    return [layer for layer in net if isinstance(layer, peft.tuners.lora.LoraLayer)]


def add_lora(net, dice):
    if not lora_layers(net):
        peft.inject_adapter_in_model(
            peft.LoraConfig(r=4, target_modules=["0", "3"], init_lora_weights=False), net
        ).eval()


def remove_lora(net, dice):
    for index, layer in enumerate(net):
        net[index] = getattr(layer, "base_layer", layer)
    vars(net).pop("peft_config", None)


def write_and_undo(net, dice):
    """A background capture may read the weight in between."""
    weight = base(net, dice).weight.data
    original = weight.clone()
    weight.zero_()
    time.sleep(0.02)
    weight.copy_(original)


def replace_storage(net, dice, keep=False):
    weight = base(net, dice).weight
    kept = weight.data if keep else None
    weight.data = torch.randn_like(weight) / 10
    return kept


EDITS = [
    lambda net, dice: base(net, dice).weight.mul_(-1.1),
    lambda net, dice: base(net, dice).weight.data[20:24].normal_(std=0.3),
    lambda net, dice: base(net, dice).weight.detach().numpy()[30].fill(0.2),
    lambda net, dice: net[1].bias.data[90:99].normal_(),
    lambda net, dice: net.load_state_dict({key: value.roll(1) for key, value in net.state_dict().items()}),
    lambda net, dice: setattr(base(net, dice), "bias", None),
    lambda net, dice: setattr(net[4], "weight", nn.Parameter(torch.randn(48, 48) / 7)),
    lambda net, dice: setattr(net[1], "eps", dice.choice([1e-5, 0.3, 2.0])),
    lambda net, dice: net.__setitem__(2, dice.choice([nn.SiLU, nn.GELU, nn.Tanh])().eval()),
    lambda net, dice: net.double().float(),
    lambda net, dice: replace_storage(net, dice, keep=True),
    replace_storage,
    write_and_undo,
    add_lora,
    remove_lora,
    lambda net, dice: [layer.set_scale("default", dice.random() * 2) for layer in lora_layers(net)],
    lambda net, dice: [layer.unmerge() if layer.merged else layer.merge() for layer in lora_layers(net)],
]


@contextlib.contextmanager
def ctrl_c_after(calls):
    """Send SIGINT when sdgraph's code has made this many calls of built-in functions."""

    def count(frame, event, function):
        nonlocal calls
        if event == "c_return" and frame.f_code.co_filename.startswith(PACKAGE):
            calls -= 1
            if calls == 0:
                signal.raise_signal(signal.SIGINT)

    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with contextlib.suppress(KeyboardInterrupt):
            sys.setprofile(count)
            yield
    finally:
        sys.setprofile(None)
        signal.signal(signal.SIGINT, handler)


class History:
    def __init__(self, seed, device, precision):
        torch.manual_seed(seed)
        self.dice, self.device, self.precision = random.Random(seed), device, precision
        self.net = network()
        self.twin, self.kept = copy.deepcopy(self.net), []
        self.restart()

    def restart(self):
        """A new runner finds only the disk cache."""
        self.runner = sdgraph.GraphRunner(self.device, strict=True, precision=self.precision, max_graphs=3)
        self.fast = self.runner.wrap(self.net)

    def input(self):
        return torch.randn(self.dice.choice([16, 16, 24, 40, 56]), WIDTH)

    def call(self, x=None):
        x = self.input() if x is None else x
        result, expected = self.fast(x), self.twin(x)
        assert (result - expected).norm() <= expected.norm() * (5e-3 if self.precision == "mixed" else 1e-4)

    def edit(self):
        edit, seed = self.dice.choice(EDITS), self.dice.getrandbits(32)
        for net in (self.net, self.twin):
            torch.manual_seed(seed)
            self.kept.append(edit(net, random.Random(seed)))

    def interrupted_call(self):
        x = self.input()
        with ctrl_c_after(int(10 ** self.dice.uniform(0, 3.7))):
            self.fast(x)
        self.call(x)

    def change_mode(self):
        self.runner.capture = self.dice.choice(["blocking", "background", "background", "never"])

    def run(self, steps):
        actions = [self.call, self.edit, self.interrupted_call, self.change_mode, self.restart]
        for action in self.dice.choices(actions, [10, 8, 4, 2, 0.5], k=steps):
            action()

    def assert_ends_on_a_graph(self):
        self.runner.capture, x = "blocking", self.input()
        for _ in range(300):  # a module that kept changing is captured again only after a pause
            before = sum(stage["replays"] for stage in self.runner.report()["stages"])
            self.call(x)
            if sum(stage["replays"] for stage in self.runner.report()["stages"]) > before:
                return
        raise AssertionError(self.runner.report())


@pytest.mark.parametrize("seed", range(int(os.environ.get("SDGRAPH_HISTORIES", 24))))
@torch.no_grad()
def test_every_answer_is_the_twins(seed, monkeypatch, empty_cache):
    device, precision = [("cpu", "full"), ("cpu", "mixed"), ("cpu", "full"), ("cuda", "full")][seed % 4]
    if device != "cpu":
        doubles.install(device, monkeypatch)
    history = History(seed, device, precision)
    history.run(steps=60)
    history.assert_ends_on_a_graph()


@torch.no_grad()
def test_a_child_that_is_forked_during_a_background_capture_works():
    net = nn.Sequential(*(nn.Linear(64, 64) for _ in range(60))).eval()
    runner, x = sdgraph.GraphRunner("cpu", strict=True, capture="background"), torch.randn(2, 64)
    fast = runner.wrap(net)
    fast(x)
    assert any(thread.name == "sdgraph capture" for thread in threading.enumerate())
    child = os.fork()
    if not child:
        signal.alarm(60)
    for _ in range(1200):
        is_right = torch.allclose(fast(x), net(x), atol=1e-5)
        if replayed := runner.report()["stages"][0]["replays"]:
            break
        time.sleep(0.05)
    if not child:
        os._exit(int(not (is_right and replayed)))
    assert is_right and replayed and os.waitpid(child, 0)[1] == 0
