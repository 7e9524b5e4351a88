"""A wrapped module does all that its unwrapped twin does, and nothing else."""

import collections
import gc
import logging
import random
import threading
import weakref

import numpy as np
import pytest
import torch
from torch import nn

import sdgraph
from tests import doubles, impure


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def assert_alike(actual, expected):
    assert type(actual) is type(expected)
    if isinstance(expected, dict):
        assert_alike(list(actual.items()), list(expected.items()))
    elif isinstance(expected, (list, tuple, collections.deque)):
        for pair in zip(actual, expected, strict=True):
            assert_alike(*pair)
    elif isinstance(expected, (torch.Tensor, np.ndarray, float)):
        torch.testing.assert_close(actual, expected, rtol=1e-3, atol=1e-3)
    else:
        assert actual == expected


def history(traits, steps, wrap):
    """Yield all that the caller can see, after each step: the name of a change, or a call's rows and strength."""
    net, settings = impure.make_net(traits)
    run, box = wrap(net), {"cache": [torch.zeros(4), torch.zeros(4)]}
    for number, step in enumerate(steps):
        torch.manual_seed(number)
        if step in impure.CHANGES:
            impure.CHANGES[step](net, settings)
            continue
        x = torch.randn(step[0], 4 if step[1] is not None else 5)
        try:
            result = run(x, box, scale=step[1])
        except RuntimeError as error:
            result = str(error)
        yield result, x, box, net.state(), torch.get_rng_state()


def compare(traits, steps, runner):
    for seen in zip(history(traits, steps, runner.wrap), history(traits, steps, lambda net: net), strict=True):
        assert_alike(*seen)


@pytest.mark.parametrize("seed", range(60))
def test_any_module_through_any_calls(seed, monkeypatch):
    dice = random.Random(seed)
    traits = dice.sample(list(impure.REPLAYABLE), 2) + dice.sample(list(impure.TRAITS), dice.randrange(3))
    calls = [(rows, scale) for rows in (2, 3) for scale in (1.0, 0.5, 0.7, 0.7)] + [(2, None)]
    steps = [dice.choice(list(impure.CHANGES) if dice.random() < 0.2 else calls) for _ in range(24)]
    device, backend = dice.choice([("cpu", "auto")] * 3 + [("cuda", "auto"), ("cuda", "cuda:plain")])
    if device != "cpu":
        doubles.install(device, monkeypatch)
    capture = dice.choice(["blocking", "blocking", "background"]) if device == "cpu" else "blocking"
    compare(traits, steps, sdgraph.GraphRunner(device, backend, capture=capture))


@pytest.mark.parametrize("trait", impure.TRAITS)
def test_each_trait_is_replayed_or_named_once(trait, caplog):
    runner = sdgraph.GraphRunner("cpu")
    compare([trait], [(3, 1.0)] * 12, runner)
    report = runner.report()
    said = [record for record in caplog.records if "moving to" in record.getMessage()]
    if trait in impure.REPLAYABLE:
        assert not report["fallbacks"] and report["stages"][-1]["replays"] >= 10
    else:
        assert len(report["fallbacks"]) == len(said) == 1 and report["stages"][-1]["backend"] == "eager"
        assert report["fallbacks"][0]["kind"] == ("graph_break" if "on data" in trait else "side_effects")


@pytest.mark.parametrize("change", ["weight", "float", "class attribute", "module variable", "array", "key"])
def test_a_change_between_calls_is_followed_without_a_fallback(change):
    runner = sdgraph.GraphRunner("cpu", strict=True)
    compare(["nothing"], [(3, 1.0), (3, 1.0), change] * 3, runner)
    assert runner.report()["stages"][0]["eager_calls"] == 0


@pytest.mark.parametrize("spoil, cure", [("train", "eval"), ("hook", "no hooks")])
def test_the_graph_returns_once_the_cause_is_gone(spoil, cure):
    runner = sdgraph.GraphRunner("cpu")
    compare(["nothing"], [spoil, *[(3, 1.0)] * 40, cure, *[(3, 1.0)] * 3], runner)
    (stage,) = runner.report()["stages"]
    assert (stage["backend"], stage["eager_calls"], stage["replays"], stage["eager_because"]) == ("fx", 40, 2, None)


def test_the_graph_returns_once_an_untraceable_hook_is_gone():
    runner, layer, x = sdgraph.GraphRunner("cpu"), nn.Linear(2, 2).eval(), torch.ones(2)
    fast, handle = runner.wrap(layer), layer.register_forward_hook(lambda module, inputs, y: y / y.max().item())
    fast(x), handle.remove(), fast(x)
    assert [stage["backend"] for stage in runner.report()["stages"]] == ["fx"]


def test_a_bad_index_costs_no_graph():
    runner, table = sdgraph.GraphRunner("cpu", strict=True), nn.Embedding(4, 2).eval()
    fast = runner.wrap(table)
    for _ in range(2):
        with pytest.raises(IndexError):
            fast(torch.tensor([9]))
        assert torch.equal(fast(torch.tensor([1])), table.weight[1:2])
    assert [(stage["captures"], stage["replays"]) for stage in runner.report()["stages"]] == [(1, 1)]


def test_the_log_names_the_offender_briefly_and_in_the_librarys_words(caplog):
    net, seen = nn.Sequential(nn.Linear(2, 2)).eval(), []
    net[0].register_forward_hook(lambda module, inputs, output: seen.append(output))
    runner = sdgraph.GraphRunner("cpu")
    runner.wrap(net)(torch.ones(2))
    runner.wrap(lambda x: x.tanh() if x.sum() > 0 else x)(torch.ones(2))
    effect, branch = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    assert "0._forward_hooks[" in effect and ".seen[0]" in effect
    assert "test_side_effects.py" in branch and 'backend="eager"' in branch and "--" not in branch and len(branch) < 900


def test_other_threads_get_real_results_while_a_trace_runs():
    net, x, answers = nn.Sequential(nn.Linear(4, 4), nn.Tanh()).eval(), torch.randn(4), []
    expected, runner = net(x), sdgraph.GraphRunner("cpu", strict=True)
    stop = threading.Event()

    def call_and_draw():
        while not stop.is_set():
            answers.append(torch.equal(net(x), expected))
            torch.rand(1)

    other = threading.Thread(target=call_and_draw)
    other.start()
    try:
        fast = runner.wrap(lambda x: net(x))
        for rows in range(1, 4):
            fast(torch.ones(rows, 4))
    finally:
        stop.set()
        other.join()
    assert answers and all(answers)


@pytest.mark.usefixtures("empty_cache")
@pytest.mark.parametrize("tie", ["storage", "parameter"])
def test_a_tied_network_leaves_nothing_wrong_in_the_cache(tie):
    tied, plain = (nn.Sequential(nn.Linear(9, 9), nn.Tanh(), nn.Linear(9, 9)).eval() for _ in range(2))
    if tie == "storage":
        tied[2].weight.data = tied[0].weight.data
    else:
        tied[2].weight = tied[0].weight
    x = torch.randn(4, 9)
    for net in (tied, plain, tied):
        torch.testing.assert_close(sdgraph.GraphRunner("cpu", strict=True).wrap(net)(x), net(x))


def test_a_buffer_may_grow():
    net = nn.Sequential(nn.Tanh()).eval()
    net.register_buffer("kept", torch.zeros(1 << 24))
    net.register_forward_hook(lambda module, inputs, output: output + len(module.kept.resize_(len(module.kept) + 4096)))
    fast = sdgraph.GraphRunner("cpu").wrap(net)
    assert [fast(torch.zeros(())).item() - (1 << 24) for _ in range(3)] == [4096, 8192, 12288]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("how", ["deleted", "cast"])
def test_old_weights_are_freed_without_another_call(how, dtype):
    runner = sdgraph.GraphRunner("cpu", strict=True)
    net = nn.Sequential(nn.Conv2d(32, 32, 3), nn.GroupNorm(4, 32), nn.Linear(6, 6)).eval().to(dtype)
    fast = runner.wrap(net)
    fast(torch.ones(1, 32, 8, 8, dtype=dtype))
    storages = [weakref.ref(weight.untyped_storage()) for weight in net.parameters()]
    if how == "cast":
        net.double()
    else:
        del net, fast
    gc.collect()
    assert not any(storage() is not None for storage in storages) and runner.report()["packed_bytes"] == 0
