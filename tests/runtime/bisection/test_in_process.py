"""Backends that raise an error or give a wrong result on one operator."""

import gc
import random
import subprocess
import sys
import time
import weakref
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.nn import functional

import sdgraph
from sdgraph.runtime.bisection.trials import Trials
from tests import doubles, reference
from tests.doubles import gaudi
from tests.runtime import test_blocks


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv, self.out = nn.LayerNorm(16), nn.Linear(16, 48), nn.Linear(16, 16)

    def forward(self, x):
        heads = [part.unflatten(2, (2, 8)).transpose(1, 2) for part in self.qkv(self.norm(x)).chunk(3, -1)]
        return x + self.out(functional.scaled_dot_product_attention(*heads).transpose(1, 2).flatten(2))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.Sequential(nn.Conv2d(4, 16, 3, padding=1), nn.GroupNorm(4, 16), nn.SiLU())
        self.halve, self.attentions = nn.Conv2d(16, 16, 3, 2, 1), nn.ModuleList([Attention()])
        self.up = nn.Sequential(nn.GroupNorm(2, 16), nn.Tanh(), nn.Upsample(scale_factor=2), nn.Conv2d(16, 4, 1))

    def forward(self, x, strength=1.5):
        h = self.halve(self.down(x))
        rows = self.attentions[0](h.flatten(2).transpose(1, 2))
        return self.up(rows.transpose(1, 2).reshape(h.shape)) * strength, x


def run(device="cpu", backend="faulty", dtype=torch.float32, calls=3, size=8, module=None, **options):
    """Call a wrapped network on new inputs, compare it with the CPU, and return the stage's entry and the fallbacks."""
    runner, exact = sdgraph.GraphRunner(device, backend, **options), Network().eval()
    module = module or Network().eval()
    exact.load_state_dict(module.to(dtype).state_dict())
    fast = runner.wrap(module.to(runner.device))
    for call in range(calls):
        x = torch.randn(2, 4, size, size).to(dtype)
        result, same = fast(x.to(runner.device), 1.5 + call)
        assert reference.error(result.float(), exact(x.float(), 1.5 + call)[0]) < 40 * torch.finfo(dtype).eps + 1e-5
        assert torch.equal(same.cpu(), x) and result.device.type == same.device.type == runner.device.type
    report = runner.report()
    return report["stages"][0], report["fallbacks"]


@pytest.fixture
def trials(monkeypatch):
    """The number of operators in each trial."""
    sizes, counted = [], Trials._counted
    monkeypatch.setattr(Trials, "_counted", lambda self, size, run: sizes.append(size) or counted(self, size, run))
    return sizes


@pytest.mark.parametrize("symptom", ["refuse", "miscompute", "late"])
@pytest.mark.parametrize(
    "operator, module, workaround",
    [
        ("aten.group_norm", "down.1", "decomposed"),
        ("aten.scaled_dot_product_attention", "attentions.0", "decomposed"),
        ("aten.chunk", "attentions.0", "decomposed"),
        ("aten.tanh", "up.1", "eagerly"),
    ],
)
def test_the_operator_is_named_and_the_rest_stays_on_the_backend(symptom, operator, module, workaround, faulty):
    compiler = faulty(symptom, operator)
    stage, (fallback,) = run()
    assert (fallback["operator"], fallback["module"], fallback["kind"]) == (operator, module, "operator_fault")
    assert fallback["to"] == f"faulty, with {operator} {workaround}" and "float32[2, " in fallback["operands"]
    assert (stage["backend"], stage["replays"], stage["captured_share"], stage["check"]) == ("faulty", 2, 1, "passed")
    assert operator not in compiler.builds[-1] and "aten.conv2d" in compiler.builds[-1]


@pytest.mark.parametrize("seed", range(12))
def test_an_operator_chosen_by_a_seed(seed, faulty, trials):
    compiler, choose = faulty("refuse", "nothing"), random.Random(seed).choice
    run(calls=1)
    operator, shape = choose(sorted(compiler.calls))
    faulty(choose(["refuse", "miscompute"]), operator, **choose([{}, {"shape": shape}]))
    stage, fallbacks = run()
    assert {fallback["operator"] for fallback in fallbacks} == {operator}
    assert (stage["backend"], stage["replays"]) == ("faulty", 2) and len(trials) <= 25


def test_only_the_failing_convolution_leaves_the_backend(faulty):
    for operator in ("aten.conv2d", "aten.convolution"):
        compiler = faulty("refuse", operator, shape=[2, 16, 4, 4])
    stage, (fallback,) = run()
    assert (fallback["module"], fallback["to"]) == ("halve", "faulty, with aten.conv2d eagerly")
    assert [build.count("aten.conv2d") for build in compiler.builds[-2:]] == [1, 1]
    assert stage["segments"] == 3 and stage["captured_share"] == pytest.approx(1 - 73728 / 204800, abs=1e-3)


def test_an_operator_that_fails_only_in_half_precision_runs_in_float32(faulty):
    faulty("miscompute", "aten.tanh", dtype="torch.bfloat16")
    stage, (fallback,) = run(dtype=torch.bfloat16)
    assert fallback["to"] == "faulty, with aten.tanh in float32" and (stage["segments"], stage["replays"]) == (1, 2)


def test_no_operator_is_blamed_if_the_backend_lacks_the_type(faulty):
    faulty("refuse", "*", dtype="torch.bfloat16")
    _, (fallback,) = run(dtype=torch.bfloat16)
    assert fallback["to"] == "fx" and "another precision" in fallback["cause"] and "operator" not in fallback


def test_a_fault_that_needs_the_models_own_values_is_found(faulty):
    module = Network().eval()
    module.up[0].weight.fill_(30)
    faulty("miscompute", "aten.tanh", above=20)
    _, (fallback,) = run(module=module)
    assert fallback["operator"] == "aten.tanh" and "depends on the values" in read(fallback, "report.md")


@pytest.mark.parametrize(
    "operator, condition, other",
    [("aten.silu", "after", "aten.group_norm"), ("aten.upsample_nearest2d", "beside", "aten.silu")],
)
def test_a_fault_of_two_operators_together(operator, condition, other, faulty):
    faulty("refuse", operator, **{condition: other})
    stage, (fallback,) = run()
    assert fallback["operator"] == operator and f"together with {other}(" in fallback["cause"]
    assert (stage["backend"], stage["replays"]) == ("faulty", 2)


def test_two_faults_in_one_graph(faulty):
    faulty("refuse", "aten.tanh")
    faulty("miscompute", "aten.layer_norm")
    stage, fallbacks = run()
    assert {fallback["operator"] for fallback in fallbacks} == {"aten.tanh", "aten.layer_norm"}
    assert (stage["backend"], stage["replays"]) == ("faulty", 2)


@pytest.mark.parametrize(
    "fault, kind", [({"operator": "*"}, "installation"), ({"operator": "aten.tanh", "times": 1}, "intermittent")]
)
def test_no_operator_is_blamed_for_a_broken_installation_or_a_passing_fault(fault, kind, faulty):
    faulty("refuse", **fault)
    stage, (fallback,) = run()
    assert (fallback["kind"], fallback["to"], stage["backend"]) == (kind, "fx", "fx") and "operator" not in fallback
    assert kind in fallback["cause"]


def test_the_next_start_makes_no_trial_and_still_logs_the_fallback(faulty, trials, caplog):
    compiler = faulty("refuse", "aten.group_norm")
    _, first = run()
    trials.clear(), compiler.shown.clear(), caplog.clear()
    stage, second = run(size=12)
    assert first[0]["to"] == second[0]["to"] and "aten.group_norm" in caplog.text
    assert "[2, 16, 8, 8]" in first[0]["operands"] and "[2, 16, 12, 12]" in second[0]["operands"]
    assert not trials and not compiler.shown and stage["backend"] == "faulty"


def test_a_new_version_of_the_backend_is_tried_afresh(faulty, monkeypatch):
    compiler = faulty("refuse", "aten.tanh")
    run()
    monkeypatch.setenv(compiler.VARIABLE, "[]")
    assert run()[1]
    monkeypatch.setattr("importlib.metadata.version", lambda name: "2" if name == "faulty_compiler" else "1")
    assert not run()[1]


@pytest.mark.parametrize("start", ["first", "second"])
def test_strict_makes_a_workaround_an_error(start, faulty):
    faulty("refuse", "aten.tanh")
    if start == "second":
        run()
    with pytest.raises(sdgraph.CaptureError, match=r"aten\.tanh\(float32\[2, 16, 4, 4\]\) in up\.1"):
        run(strict=True)


def test_past_the_budget_the_stage_falls_back_and_the_next_start_does_not_search(faulty, trials, monkeypatch):
    faulty("refuse", "aten.tanh")
    monkeypatch.setenv("SDGRAPH_BISECT_SECONDS", "1e-9")
    stage, (fallback,) = run()
    assert stage["backend"] == "fx" and "sdgraph diagnose" in fallback["cause"]
    monkeypatch.delenv("SDGRAPH_BISECT_SECONDS")
    trials.clear()
    assert run()[0]["backend"] == "fx" and not trials


@pytest.mark.parametrize("setting", ["soon", "-1", "nan"])
def test_a_bad_budget_is_refused(setting, monkeypatch):
    monkeypatch.setenv("SDGRAPH_BISECT_SECONDS", setting)
    with pytest.raises(sdgraph.InputError, match="SDGRAPH_BISECT_SECONDS"):
        sdgraph.GraphRunner("cpu")


def test_a_program_with_a_workaround_follows_the_weights(faulty):
    faulty("refuse", "aten.tanh")
    runner, module, x = sdgraph.GraphRunner("cpu", "faulty"), Network().eval(), torch.randn(2, 4, 8, 8)
    fast = runner.wrap(module)
    for weight in (module.halve.weight, module.up[3].bias, module.up[0].weight, module.down[0].bias):
        torch.testing.assert_close(fast(x), module(x))
        weight.data.mul_(-2)
    torch.testing.assert_close(fast(x), module(x))
    assert runner.report()["stages"][0]["replays"] == 4


def test_a_program_with_a_workaround_does_not_keep_its_module_alive(faulty):
    faulty("refuse", "aten.tanh")
    run(calls=1)
    runner, module = sdgraph.GraphRunner("cpu", "faulty"), Network().eval()
    fast, x = runner.wrap(module), torch.randn(2, 4, 8, 8)
    fast(x)
    argument, weight = weakref.ref(x), weakref.ref(module.halve.weight)
    del x
    gc.collect()
    assert argument() is None
    del fast, module
    gc.collect()
    assert weight() is None and runner.report()["stages"][0]["segments"] == 3


def test_a_background_capture_bisects_on_its_own_thread(faulty):
    faulty("refuse", "aten.tanh")
    runner, module = sdgraph.GraphRunner("cpu", "faulty", capture="background"), Network().eval()
    fast, x, deadline = runner.wrap(module), torch.randn(2, 4, 8, 8), time.monotonic() + 120
    while not (runner.report()["stages"] and runner.report()["stages"][0]["replays"]):
        torch.testing.assert_close(fast(x), module(x))
        assert time.monotonic() < deadline
        time.sleep(0.02)
    assert [fallback["operator"] for fallback in runner.report()["fallbacks"]] == ["aten.tanh"]
    assert runner.report()["stages"][0]["backend"] == "faulty"


def test_blocks_share_one_bisection(faulty, trials):
    faulty("refuse", "aten.layer_norm")
    runner, fast, unwrapped = test_blocks.wrapped(test_blocks.Branching(), "cpu", "faulty", strict=False)
    test_blocks.call_both(fast, unwrapped)
    (fallback,) = runner.report()["fallbacks"]
    assert fallback["module"] == "layers.0.norm" and len(trials) < 15
    assert test_blocks.rows(runner) == {("Layer", "faulty"): (test_blocks.DEPTH, test_blocks.DEPTH)}


def read(fallback, name):
    return Path(fallback["reproducer"], name).read_text(encoding="utf-8")


@pytest.mark.parametrize("symptom, words", [("refuse", "status 77"), ("miscompute", "wrong result")])
def test_the_reproducer_shows_the_fault_without_sdgraph(symptom, words, faulty, monkeypatch):
    compiler = faulty(symptom, "aten.silu", after="aten.group_norm")
    _, (fallback,) = run()
    script, report = read(fallback, "reproduce.py"), read(fallback, "report.md")
    assert len(script.splitlines()) < 70 and script in report
    assert all(text in report for text in ("faulty_compiler 1", f"torch {torch.__version__.partition('+')[0]}"))
    command = [sys.executable, "-c", f"import sys; sys.modules['sdgraph'] = None\n{script}"]
    failing = subprocess.run(command, capture_output=True, text=True)
    assert failing.returncode == 1 and words in failing.stderr
    monkeypatch.delenv(compiler.VARIABLE)
    exec(script, {})  # with the fault repaired, it passes


def test_the_reproducer_is_the_same_for_other_weights_and_inputs(faulty, tmp_path, monkeypatch):
    faulty("refuse", "aten.conv2d")
    files = []
    for cache in ("one", "two"):
        monkeypatch.setenv("SDGRAPH_CACHE_DIR", str(tmp_path / cache))
        fallback = run()[1][0]
        files.append(
            [read(fallback, name).replace(str(tmp_path / cache), "") for name in ("reproduce.py", "report.md")]
        )
    assert files[0] == files[1]


@pytest.mark.simulated
@pytest.mark.parametrize(
    "kernel, operator, workaround",
    [("native_group_norm", "aten.group_norm", "decomposed"), ("tanh", "aten.tanh", "on the CPU")],
)
def test_a_kernel_that_gaudi_cannot_compile_in_any_mode(kernel, operator, workaround, monkeypatch):
    card = doubles.simulate("hpu", monkeypatch)
    card.fail(kernel, gaudi.STATUS_26, times=None)
    for _ in ("first start", "second start"):
        replays = card.count("replay")
        stage, (fallback,) = run("hpu", "auto")
        assert (fallback["operator"], fallback["to"]) == (operator, f"hpu, with {operator} {workaround}")
        assert (stage["backend"], stage["replays"], stage["captured_share"]) == ("hpu", 2, 1)
        assert card.count("replay") >= replays + 2
        card.assert_clean()


@pytest.mark.simulated
@pytest.mark.parametrize("double", ["cuda", "xpu"])
def test_a_kernel_that_cannot_be_recorded_runs_between_two_graphs(double, monkeypatch):
    card = doubles.simulate(double, monkeypatch)

    def refuse(tape, function):
        if "tanh" in str(function):
            raise RuntimeError("operation not permitted when stream is capturing")

    monkeypatch.setattr(card, "on_record", refuse)
    stage, (fallback,) = run(double, "auto")
    assert fallback["to"] == f"{double}, with aten.tanh eagerly" and fallback["module"] == "up.1"
    assert (stage["backend"], stage["replays"], stage["segments"]) == (double, 2, 3)
    compile(read(fallback, "reproduce.py"), "reproduce.py", "exec")
