"""What a host application needs of `wrap`: options dicts, callables, swapped weights, `release` and `trust`."""

import copy
import gc
import sys
import uuid
import weakref

import einops
import pytest
import torch
from torch import nn
from torch.nn import functional

import sdgraph

X = torch.linspace(-1, 1, 32).view(4, 8)


@pytest.fixture(autouse=True)
def no_grad():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def runner():
    return sdgraph.GraphRunner("cpu")


def total(runner, key):
    return sum(stage[key] for stage in runner.report()["stages"])


def test_a_wrapped_module_takes_the_modules_place(runner):
    parent = nn.Sequential(inner := nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))).eval()
    twin = copy.deepcopy(parent)
    parent[0] = runner.wrap(inner).eval()
    assert list(parent.state_dict()) == list(twin.state_dict())
    assert [name for name, _ in parent.named_parameters()] == [name for name, _ in twin.named_parameters()]
    for scale in (1, 2):
        weights = {name: value * scale for name, value in twin.state_dict().items()}
        for module in (parent, twin):
            module.load_state_dict(weights)
        torch.testing.assert_close(parent(X), twin(X))
    assert total(runner, "replays") == 1
    assert parent.double().train()[0].training and inner.training and inner[0].weight.dtype == torch.float64
    assert type(copy.deepcopy(parent)[0]) is nn.Sequential


def test_options_that_are_only_passed_along_are_not_in_the_signature(runner):
    def function(x, options):
        extras = {key: options[key] for key in options}
        return x * extras["gain"] + extras["bias"]

    fast = runner.wrap(function)
    for step in range(2, 8):
        options = {"gain": step / 2, "bias": X * step, "id": uuid.uuid4(), "sigmas": torch.ones(step), "step": step}
        torch.testing.assert_close(fast(X, options | {"done": lambda: None}), function(X, options))
    assert (total(runner, "captures"), total(runner, "replays")) == (1, 4) and not runner.report()["fallbacks"]


def swallowing(x, value):
    try:
        return x * value[0]
    except Exception:
        return x


SENTINEL, MARKED = object(), [0]
READS = {
    "arithmetic": (lambda x, value: x * value, [2, 3]),
    "a function of torch": (lambda x, value: torch.cat([x, value]), [X, -X]),
    "truth": (lambda x, value: x if value else -x, [[], [0]]),
    "length": (lambda x, value: x * len(value), [(0,), (0, 0)]),
    "a shape": (lambda x, value: x * value.shape[0], [torch.ones(2), torch.ones(3)]),
    "a key": (lambda x, value: x * {1: 2, 2: 5}[value], [1, 2]),
    "isinstance": (lambda x, value: x if isinstance(value, list) else -x, [[1], (1,)]),
    "type": (lambda x, value: x if type(value) is list else -x, [(1,), [1]]),
    "a sentinel": (lambda x, value: x if value is SENTINEL else -x, [object(), SENTINEL]),
    "a global's identity": (lambda x, value: x if value is MARKED else -x, [[0], MARKED]),
    "a function's identity": (
        lambda x, value: x if value is functional.relu else -x,
        [functional.silu, functional.relu],
    ),
    "an error that is caught": (swallowing, [[2], [3]]),
    "a result": (lambda x, value: (x * 2, value), [1, 2]),
    "an attribute": (lambda x, value: x * value.int, [uuid.UUID(int=2), uuid.UUID(int=3)]),
}


@pytest.mark.parametrize("read", READS)
def test_every_way_to_read_an_option_gives_the_eager_result(runner, read):
    use, values = READS[read]
    fast = runner.wrap(lambda x, options: use(x, options["value"]))
    for value in [values[0]] * 3 + [values[1]] * 3 + values:
        torch.testing.assert_close(fast(X, {"value": value, "id": uuid.uuid4()}), use(X, value))
    assert total(runner, "replays") or read in ("a sentinel", "an attribute")


def test_a_write_to_an_options_dict_reaches_the_callers_dict(runner):
    def function(x, options):
        options["index"] = 0
        return x * 2

    fast = runner.wrap(function)
    for before in (0, 0, 0, 5, 5, 5):
        options = {"index": before, "id": (request := uuid.uuid4())}
        fast(X, options)
        assert options == {"index": 0, "id": request}
    assert total(runner, "replays") == 3


def test_each_callable_argument_has_a_program_that_follows_its_closure(runner):
    layer, shifts = nn.Linear(8, 8), torch.zeros(8)
    fast, patches = (
        runner.wrap(lambda x, patch: layer(patch(x) if patch else x)),
        (None, lambda x: x + shifts, torch.sin),
    )
    for patch in patches * 4:
        shifts += 1
        torch.testing.assert_close(fast(X, patch), layer(patch(X) if patch else X))
    assert (total(runner, "captures"), total(runner, "replays")) == (3, 9)


def test_a_new_callable_on_every_call_is_not_captured_each_time(runner):
    fast = runner.wrap(lambda x, patch: patch(x))
    for step in range(12):
        torch.testing.assert_close(fast(X, lambda x, step=step: x + step), X + step)
        torch.testing.assert_close(fast(X, torch.sin), X.sin())
    assert total(runner, "captures") == 4 and "new function" in runner.report()["fallbacks"][0]["error"]


def test_a_swapped_parameter_needs_no_trace_but_a_changed_setting_with_it_does(runner, traces):
    module = nn.Sequential(nn.Linear(8, 8), nn.LeakyReLU(0.1)).eval()
    fast = runner.wrap(module)
    for step in range(6):
        module[0].weight = nn.Parameter(torch.randn(8, 8))
        module[1].negative_slope = 0.5 if step == 5 else module[1].negative_slope
        assert len(traces) <= 1 or step == 5
        for _ in range(2):
            torch.testing.assert_close(fast(X), module(X))
    assert (total(runner, "captures"), total(runner, "rebinds"), total(runner, "replays")) == (2, 4, 6)


def test_release_frees_weights_and_keeps_the_trace(traces):
    runner, x = sdgraph.GraphRunner("cpu", precision="mixed"), torch.randn(64, 256)
    module = nn.Sequential(nn.Linear(256, 256), nn.GELU(), nn.Linear(256, 256)).eval()
    module.forward = lambda x: module[2](module[1](module[0](x)))  # user code, which the disk cache doesn't hold
    (fast := runner.wrap(module))(x)
    assert runner.report()["packed_bytes"] > 250_000
    old, module[0].weight = weakref.ref(module[0].weight), nn.Parameter(torch.randn(256, 256) / 16)
    runner.release()
    gc.collect()
    assert old() is None and runner.report()["packed_bytes"] == 0
    torch.testing.assert_close(fast(x), module(x), atol=2e-3, rtol=0)
    assert len(traces) == 1 and runner.report()["packed_bytes"] > 250_000
    runner.max_packed_bytes = 0
    torch.testing.assert_close(fast(x), module(x), atol=2e-3, rtol=0)
    assert runner.report()["packed_bytes"] < 10_000 and not total(runner, "eager_calls")


class InPlace(nn.Linear):
    def forward(self, x, other):
        x += super().forward(x)
        return x * other


@pytest.mark.parametrize("shares_memory", [False, True])
def test_a_blocks_write_to_its_argument_is_repeated(runner, shares_memory):
    blocks = nn.ModuleList(InPlace(8, 8) for _ in range(3))

    def run(x):
        x = x.clone()
        return [block(x[1:], x[:-1] if shares_memory else X[1:]) for block in blocks], x

    fast = runner.wrap(run, blocks_of=blocks)
    for step in range(4):
        torch.testing.assert_close(fast(X + step), run(X + step))
    assert bool(runner.report()["fallbacks"]) == shares_memory and bool(total(runner, "replays")) != shares_memory


def test_einops_and_classmethods_cost_nothing(monkeypatch):
    class Net(nn.Linear):
        @classmethod
        def gain(cls):
            return 2

        def forward(self, x):
            return self.gain() * super().forward(einops.rearrange(x, "(a b) c -> b a c", a=2))

    runner = sdgraph.GraphRunner("cpu", strict=True)
    (fast := runner.wrap(net := Net(8, 8)))(X)
    with monkeypatch.context() as patch:
        patch.setattr("sdgraph.runtime.guards.changes.Snapshot", None)  # a replay must take no new one
        fast(X)
    Net.gain = classmethod(lambda cls: 3)
    torch.testing.assert_close(fast(X), net(X))
    assert (total(runner, "captures"), total(runner, "replays")) == (2, 1)


PACKAGE = """
import argparse, torch
args = argparse.Namespace(gain=2)
factors = (1, 1)
def adding(amount):
    return lambda x: x + amount
add = adding(0)
class Net(torch.nn.Linear):
    shift = 0
    def forward(self, x):
        return add(super().forward(x)) * args.gain * factors[1] + self.shift + {offset}
"""


def test_a_trusted_packages_graphs_are_cached_by_its_source_and_its_settings(
    tmp_path, monkeypatch, restores_trust, traces
):
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(sys, "dont_write_bytecode", True)

    def new_process(offset=0, gain=2, shift=0):
        (tmp_path / "some_host.py").write_text(PACKAGE.format(offset=offset))
        sys.modules.pop("some_host", None)
        sdgraph.runtime.guards.libraries._hash_of_sources.cache_clear()
        package, traces[:] = __import__("some_host"), []
        package.args.gain, package.Net.shift = gain, shift
        sdgraph.trust("some_host")
        fast = sdgraph.GraphRunner("cpu", strict=True).wrap(net := package.Net(8, 8))
        torch.testing.assert_close(fast(X), net(X))
        count, package.args.gain = len(traces), 7
        torch.testing.assert_close(fast(X), net(X))
        for name, value in {"factors": (1, 3), "add": package.adding(5)}.items() if offset else ():
            setattr(package, name, value)
            torch.testing.assert_close(fast(X), net(X))
        return count

    assert [new_process(gain=7), new_process(gain=7), new_process(gain=3)] == [1, 0, 1]
    assert [new_process(gain=7, shift=1), new_process(gain=7, offset=1)] == [1, 1]
    del sys.modules["some_host"]


def test_bad_arguments(runner):
    for name in ("no_such_package", "torch.nn", 3):
        with pytest.raises(sdgraph.InputError, match="top-level packages"):
            sdgraph.trust(name)
    with pytest.raises(sdgraph.InputError, match="max_packed_bytes"):
        runner.max_packed_bytes = -1
    with pytest.raises(sdgraph.InputError, match="blocks_of"):
        runner.wrap(print, blocks_of="model")
