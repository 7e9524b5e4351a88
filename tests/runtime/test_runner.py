"""What GraphRunner promises, whatever it wraps."""

import collections
import dataclasses
import json
import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn

import sdgraph
from sdgraph.runtime.program import GraphProgram
from sdgraph.runtime.targets.cpu.backend import CpuBackend

Pair = collections.namedtuple("Pair", "left right")


@dataclasses.dataclass(frozen=True)
class Record:
    value: torch.Tensor
    label: str


@pytest.fixture(autouse=True)
def no_gradients():
    torch.manual_seed(0)
    with torch.no_grad():
        yield


@pytest.fixture
def runner():
    return sdgraph.GraphRunner("cpu", strict=True)


def totals(runner):
    stages = runner.report()["stages"]
    return tuple(sum(stage[key] for stage in stages) for key in ("captures", "replays", "eager_calls"))


def network():
    return nn.Sequential(nn.Conv2d(4, 8, 3), nn.BatchNorm2d(8), nn.SiLU(), nn.Linear(6, 6)).eval()


def picture():
    return torch.randn(2, 4, 8, 8)


def test_the_cache_is_bounded_and_drops_the_longest_unused():
    runner = sdgraph.GraphRunner("cpu", strict=True, max_graphs=2)
    fast = runner.wrap(torch.tanh)
    for size in (1, 2, 1, 3, 1, 2):
        fast(torch.ones(size))
    assert [stage["captures"] for stage in runner.report()["stages"]] == [1, 2, 1]
    assert len(runner._engine.programs.live()) == 2


def test_threads_share_one_capture_per_shape(runner):
    module, barrier = network(), threading.Barrier(4)
    fast = runner.wrap(module)
    work = [[(x, module(x)) for x in (torch.randn(rows, 4, 8, 8) for rows in (1, 2) * 5)] for _ in range(4)]

    @torch.no_grad()
    def run(pairs):
        barrier.wait()
        return [(fast(x), expected) for x, expected in pairs]

    with ThreadPoolExecutor(4) as pool:
        for results in pool.map(run, work):
            torch.testing.assert_close(*zip(*results, strict=True))
    assert totals(runner) == (2, 38, 0)


def test_nested_arguments_and_results_keep_their_form(runner):
    def stage(pair, *, options):
        total = pair.left + pair.right[0] * options["record"].value
        return {"pair": Pair(total, None), "rest": [Record(-total, options["record"].label), (3, options["flag"])]}

    fast = runner.wrap(stage)
    for _ in range(2):
        a, b, c = torch.randn(3, 4)
        result = fast(Pair(a, [b]), options={"record": Record(c, "text"), "flag": True})
        assert type(result["pair"]) is Pair and result["pair"].right is None and result["rest"][1] == (3, True)
        assert result["rest"][0].label == "text"
        torch.testing.assert_close((result["pair"].left, result["rest"][0].value), (a + b * c, -a - b * c))
    assert totals(runner) == (1, 1, 0)


@pytest.mark.parametrize("first, second", [(1, True), (1, 1.0), (0.0, -0.0), ("1", 1), ((1,), [1]), (None, ())])
def test_equal_looking_values_have_their_own_graphs(runner, first, second):
    fast = runner.wrap(lambda x, value: (x + 1, repr(value)))
    assert [fast(torch.ones(1), value)[1] for value in (first, second)] == [repr(first), repr(second)]


def test_a_transposed_input_has_its_own_graph(runner):
    fast, x = runner.wrap(lambda x: x * (2 if x.is_contiguous() else 3)), torch.randn(3, 3)
    torch.testing.assert_close((fast(x), fast(x.t())), (x * 2, x.t() * 3))


def test_an_opaque_argument_runs_eagerly_and_says_so_once():
    runner, box = sdgraph.GraphRunner("cpu"), threading.local()
    fast = runner.wrap(lambda x, box: x * box.factor)
    for box.factor in (2, 3):
        assert fast(torch.ones(()), box) == box.factor
    assert totals(runner) == (0, 0, 2) and len(runner.report()["fallbacks"]) == 1


EDITS = {
    "in place": lambda m: m[0].weight.mul_(2),
    "through data": lambda m: m[3].weight.data.add_(1),
    "new storage": lambda m: setattr(m[0].weight, "data", torch.randn(8, 4, 3, 3)),
    "new parameter": lambda m: setattr(m[3], "weight", nn.Parameter(torch.randn(6, 6))),
    "state dict": lambda m: m.load_state_dict(network().state_dict()),
    "assigned state dict": lambda m: m.load_state_dict(network().state_dict(), assign=True),
    "buffer": lambda m: m[1].running_mean.add_(1),
    "attribute": lambda m: setattr(m[1], "eps", 5.0),
    "submodule": lambda m: m.__setitem__(2, nn.Tanh()),
    "hook": lambda m: m[2].register_forward_hook(lambda module, inputs, output: output * 2),
    "patched forward": lambda m: setattr(m[2], "forward", torch.cos),
}


@pytest.mark.parametrize("device", ["cpu", "lazy"])
@pytest.mark.parametrize("edit", EDITS)
def test_no_answer_comes_from_stale_weights(edit, device):
    runner, module, x = sdgraph.GraphRunner(device, strict=True), network(), picture()
    fast = runner.wrap(module)
    before = fast(x)
    EDITS[edit](module)
    torch.testing.assert_close(fast(x), module(x), rtol=1e-4, atol=1e-4)
    assert not torch.allclose(before, module(x), atol=1e-2) and totals(runner)[2] == 0


def test_an_edit_reaches_every_shape_and_captures_nothing(runner):
    module, inputs = network(), [picture(), picture()[:1]]
    fast = runner.wrap(module)
    for _ in range(2):
        torch.testing.assert_close([fast(x) for x in inputs], [module(x) for x in inputs], rtol=1e-4, atol=1e-4)
        module[0].weight.mul_(2)
    assert totals(runner) == (2, 2, 0)


def test_a_function_follows_its_closure(runner):
    weight, factor = torch.ones(2), 2
    fast = runner.wrap(lambda x: x * weight.exp() * factor)
    for factor in (2, 3):
        for _ in range(2):
            torch.testing.assert_close(fast(torch.ones(2)), weight.exp() * factor)
            weight.add_(1)


def test_inference_mode_may_come_and_go(runner):
    with torch.inference_mode():
        module, x = network(), picture()
        fast = runner.wrap(module)
        fast(x)
        module[0].weight.mul_(2)
        torch.testing.assert_close(fast(x), module(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(fast(x.clone()), module(x), rtol=1e-4, atol=1e-4)
    assert totals(runner) == (1, 2, 0)


def test_calls_that_need_gradients_get_them(runner):
    module, x = network(), picture()
    fast = runner.wrap(module)
    fast(x)
    with torch.enable_grad():
        gradients = [torch.autograd.grad(run(x).square().sum(), module[0].weight) for run in (fast, module)]
    torch.testing.assert_close(*gradients)
    assert totals(runner) == (1, 0, 1)


def test_autocast_has_its_own_graph_and_its_own_constants(runner):
    weight, x = torch.randn(8, 8), torch.randn(8, 8)

    def stage(x):
        return x + (weight @ weight).float()

    fast = runner.wrap(stage)
    for enabled in (True, False, True, False):
        with torch.autocast("cpu", enabled=enabled):
            torch.testing.assert_close(fast(x), stage(x))
    assert totals(runner) == (2, 2, 0)


def test_a_module_in_training_mode_keeps_its_side_effects():
    runner, module, x = sdgraph.GraphRunner("cpu"), network().train(), picture()
    fast = runner.wrap(module)
    for _ in range(3):
        fast(x)
    assert module[1].num_batches_tracked == 3 and ".eval()" in runner.report()["fallbacks"][0]["fix"]


def test_a_hoisted_result_belongs_to_the_caller():
    weight = torch.ones(3)
    for device in ("cpu", "lazy"):
        fast = sdgraph.GraphRunner(device, strict=True).wrap(lambda x: (weight * 2, x))
        x = fast.__call__.module.device.upload(torch.ones(1))
        fast(x)[0].zero_()
        assert fast(x)[0].tolist() == [2, 2, 2]


@pytest.mark.parametrize("method", [(CpuBackend, "build"), (GraphProgram, "__call__")])
def test_a_failure_falls_back_once_even_after_eviction(method, monkeypatch, caplog):
    monkeypatch.setenv("SDGRAPH_BISECT_SECONDS", "0")  # its trials would count as attempts
    attempts = []
    monkeypatch.setattr(*method, lambda *args: attempts.append(1) or 1 / 0)
    runner, x = sdgraph.GraphRunner("cpu", max_graphs=1), torch.randn(3)
    fast = runner.wrap(torch.tanh, "squash")
    for tensor in (x, x[:2], x, x):
        assert torch.equal(fast(tensor), tensor.tanh())
    report = json.loads(json.dumps(runner.report()))
    assert len(attempts) == len(report["fallbacks"]) == 2 and totals(runner) == (0, 0, 4)
    expected = {"stage": "squash", "shape": "3", "from": "fx", "to": "eager", "kind": "unknown"}
    assert expected.items() <= report["fallbacks"][0].items() and "ZeroDivision" in report["fallbacks"][0]["error"]
    assert sum(record.levelno >= logging.WARNING for record in caplog.records) == 2


def test_strict_makes_a_fallback_an_error_every_time(runner):
    fast = runner.wrap(lambda x: x if x.sum() > 0 else -x, "branch")
    for _ in range(2):
        with pytest.raises(sdgraph.CaptureError, match=r"branch \[2\]: fx failed"):
            fast(torch.ones(2))


@pytest.mark.parametrize("is_library_code", [True, False])
@pytest.mark.parametrize("strict", [True, False])
def test_the_modules_own_error_is_no_fallback(is_library_code, strict):
    runner, module = sdgraph.GraphRunner("cpu", strict=strict), network()
    with pytest.raises(RuntimeError, match="to have 4 channels") as raised:
        runner.wrap(module if is_library_code else lambda x: module(x))(torch.ones(1, 3, 8, 8))
    assert type(raised.value) is RuntimeError and runner.report()["fallbacks"] == []


def test_the_ninth_shape_is_still_compiled(monkeypatch):
    runs = []

    def counting(graph, example):
        return lambda *arguments: runs.append(arguments[-1].shape) or graph(*arguments)

    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda function, backend, **rest: real(function, backend=counting, **rest))
    fast = sdgraph.GraphRunner("cpu", "compile", strict=True).wrap(torch.tanh)
    for size in range(1, 12):
        fast(torch.ones(size))
        runs.clear()
        torch.testing.assert_close(fast(torch.ones(size)), torch.ones(size).tanh())
        assert runs == [(size,)]


def test_a_number_that_keeps_changing_gets_advice(runner, caplog):
    fast = runner.wrap(torch.mul)
    for step in range(16):
        fast(torch.ones(1), step)
    assert "Pass numbers that change as tensors" in caplog.text


@pytest.mark.parametrize(
    "arguments, message",
    [
        ({"device": "tpu"}, "unknown device"),
        ({"device": "cuda:999"}, "cuda"),
        ({"backend": "fast"}, "unknown backend"),
        ({"backend": "cuda:fancy"}, "unknown backend"),
        ({"device": "cpu", "backend": "hpu"}, "doesn't run on"),
        ({"device": "cpu", "backend": "cuda:plain"}, "doesn't run on"),
        ({"device": "lazy", "backend": "fx"}, "doesn't run on"),
        ({"device": "cpu", "backend": "compile:inducter"}, "no backend 'inducter'; try inductor"),
        ({"max_graphs": 0}, "at least 1"),
    ],
)
def test_bad_settings_are_refused(arguments, message):
    with pytest.raises(sdgraph.InputError, match=message):
        sdgraph.GraphRunner(**arguments)
