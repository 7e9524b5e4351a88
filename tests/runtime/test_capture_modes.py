"""`capture="background"` and `"never"`, and shapes that change too often."""

import threading

import pytest
import torch
from torch import nn

import sdgraph
from sdgraph.runtime import background, policy
from sdgraph.runtime.targets.cpu.backend import CpuBackend
from tests import doubles, reference
from tests.census import survey

pytestmark = pytest.mark.usefixtures("empty_cache")
PATIENCE = 120


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def network():
    return nn.Sequential(nn.Linear(32, 32), nn.GELU(), nn.Linear(32, 32)).eval()


def counts(runner):
    return [(stage["captures"], stage["replays"], stage["eager_calls"]) for stage in runner.report()["stages"]]


def call(fast, rows):
    x = torch.randn(rows, 32).to(fast.sdgraph_target[0].weight)
    torch.testing.assert_close(fast(x).cpu(), fast.sdgraph_target(x).cpu(), rtol=1e-4, atol=1e-4)


def finish_jobs(meanwhile=lambda: None):
    for _ in range(PATIENCE * 20):
        if not (jobs := [thread for thread in threading.enumerate() if isinstance(thread, background.CaptureThread)]):
            return
        jobs[0].join(0.05)
        meanwhile()
    raise AssertionError("a background capture never ended")


@pytest.fixture
def gate(monkeypatch):
    """Builds on another thread wait until it is set."""
    opened, build = threading.Event(), CpuBackend.build

    def waiting(*arguments):
        assert not background.is_background_thread() or opened.wait(PATIENCE)
        return build(*arguments)

    monkeypatch.setattr(CpuBackend, "build", waiting)
    yield opened
    opened.set()


def test_calls_are_answered_while_a_program_is_built(gate):
    runner = sdgraph.GraphRunner("cpu", strict=True)
    fast = runner.wrap(network())
    call(fast, 1)
    runner.capture = "background"
    for rows in (2, 1, 2, 1):
        call(fast, rows)
    assert counts(runner) == [(1, 2, 0), (0, 0, 2)] and "being built" in runner.report()["stages"][1]["eager_because"]
    gate.set()
    finish_jobs()
    call(fast, 2)
    assert counts(runner)[1] == (1, 1, 2)
    reference.assert_ran_on({**runner.report(), "stages": runner.report()["stages"][:1]}, "fx")


CHANGES = {
    "values": lambda net: net[0].weight.mul_(3),
    "storage": lambda net: setattr(net[0].weight, "data", net[0].weight * 3),
    "structure": lambda net: net.__setitem__(1, nn.Tanh().eval()),
}


@pytest.mark.parametrize("calls_meanwhile", [0, 1])
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_during_the_build_is_followed(change, calls_meanwhile, gate):
    runner, net = sdgraph.GraphRunner("cpu", strict=True, capture="background"), network()
    fast = runner.wrap(net)
    call(fast, 64)
    CHANGES[change](net)
    for _ in range(calls_meanwhile):
        call(fast, 64)
    gate.set()
    for _ in range(3):
        finish_jobs()
        call(fast, 64)
    assert counts(runner)[0][1] >= 1


def test_a_failure_in_the_background_is_a_fallback_of_the_next_call(monkeypatch):
    monkeypatch.setattr(CpuBackend, "build", lambda *arguments: 1 / 0)
    runner = sdgraph.GraphRunner("cpu", capture="background")
    fast = runner.wrap(network())
    for _ in range(3):
        call(fast, 1)
        finish_jobs()
    assert [(entry["from"], entry["to"]) for entry in runner.report()["fallbacks"]] == [("fx", "eager")]


@pytest.mark.simulated
@pytest.mark.parametrize("double", ["cuda", "hpu"])
def test_a_card_records_between_calls(double, monkeypatch):
    card = doubles.simulate(double, monkeypatch)
    runner = sdgraph.GraphRunner(double, strict=True, capture="background")
    fast = runner.wrap(network().to(runner.device))
    call(fast, 2)
    finish_jobs(meanwhile=lambda: call(fast, 2))
    call(fast, 2)
    (stage,) = runner.report()["stages"]
    assert stage["backend"] == double and stage["replays"] and card.count("capture") == 1


def test_the_lazy_device_compiles_between_calls():
    runner = sdgraph.GraphRunner("lazy", strict=True, capture="background")
    fast = runner.wrap(network())
    call(fast, 2)
    finish_jobs(meanwhile=lambda: call(fast, 2))
    call(fast, 2)
    assert runner.report()["stages"][0]["backend"] == "lazy" and counts(runner)[0][1]


def test_never_uses_the_disk_cache_and_traces_nothing():
    call(sdgraph.GraphRunner("cpu").wrap(network()), 1)
    runner = sdgraph.GraphRunner("cpu", strict=True, capture="never")
    fast = runner.wrap(network())
    for rows in (1, 2) * 5:
        call(fast, rows)
    cached, unseen = runner.report()["stages"]
    assert (
        counts(runner) == [(1, 4, 0), (0, 0, 5)] and cached["graph"] == "cache" and "never" in unseen["eager_because"]
    )
    runner.capture = "blocking"
    call(fast, 2)
    assert counts(runner)[1] == (1, 0, 5)


@pytest.mark.parametrize("capture", ["background", "never"])
def test_load_takes_a_mode(capture):
    pipe = sdgraph.load(device="cpu", precision="full", strict=True, capture=capture)
    expected = sdgraph.load(use_graph=False)(steps=3)
    for _ in range(2):
        reference.assert_same_pictures(pipe(steps=3), expected)
        finish_jobs()
    assert [captures for captures, _, _ in counts(pipe.runner)] == [int(capture == "background")] * 3


def test_lengths_that_keep_changing_stop_capturing_until_one_stays(monkeypatch, caplog):
    monkeypatch.setattr(policy.CaptureStats, "has_paid_off", False)
    monkeypatch.setattr(policy, "_CAPTURED_ANYWAY_AT", 1e9)
    monkeypatch.setattr("sdgraph.runtime.blocks.finding.BlockFinder.planned_split", lambda *arguments: None)
    (pipe, options), unwrapped = survey.build("Qwen-Image"), survey.build("Qwen-Image")[0]
    runner = sdgraph.accelerate(pipe, components=["transformer"])
    for length in range(3, 13):
        mask = torch.ones(1, length).long()
        options |= {"prompt": None, "prompt_embeds": torch.randn(1, length, 16), "prompt_embeds_mask": mask}
        torch.testing.assert_close(survey.draw(pipe, options), survey.draw(unwrapped, options), rtol=0, atol=1e-3)
    assert [captures for captures, _, _ in counts(runner)] == [1] * 6 + [0] * 4 and "too often" in caplog.text
    survey.draw(pipe, options, num_inference_steps=140)
    assert counts(runner)[-1][0] == 1


def test_a_half_precision_picture_is_drawn_by_one_backend_and_says_which(monkeypatch):
    monkeypatch.setenv("SDGRAPH_NATIVE", "0")  # as on a card, the products stay in bfloat16
    pipe = sdgraph.load(device="cpu", precision="bf16", strict=True, capture="background")
    request = {"steps": 4, "height": 32, "width": 32}
    first = pipe(**request, progress=lambda done, total: finish_jobs())[0]
    assert counts(pipe.runner)[1] == (1, 0, 4) and "Backend: eager" in first.info["parameters"]
    assert "Backend" not in pipe(**request)[0].info["parameters"] and counts(pipe.runner)[1] == (1, 4, 4)
