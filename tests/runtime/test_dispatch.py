"""The shape of the runtime: the function that decides, the path of a replay, and lowering apart from binding."""

import copy
import os
import sys
from types import SimpleNamespace

import pytest
import torch
from torch import nn

import sdgraph
from sdgraph.reporting.report import StageRecord
from sdgraph.runtime.cache import GraphEntry
from sdgraph.runtime.dispatch import Action, decide
from sdgraph.runtime.policy import CaptureConfig, RecaptureThrottle
from sdgraph.runtime.program import BoundGraph, GraphProgram, WeightSet

pytestmark = pytest.mark.usefixtures("no_grad")


@pytest.fixture
def no_grad():
    with torch.no_grad():
        yield


def network():
    return nn.Sequential(nn.Conv2d(16, 32, 3, padding=1), nn.GroupNorm(4, 32), nn.SiLU(), nn.Linear(16, 48)).eval()


def program(may_miss_writes, have_changed):
    return SimpleNamespace(may_miss_writes=may_miss_writes, weights=SimpleNamespace(have_changed=have_changed))


@pytest.mark.parametrize(
    ("backends", "capture", "mode", "is_building", "has_tried", "action"),
    [
        (["fx", "eager"], None, "blocking", False, False, Action.BUILD),
        (["fx", "eager"], None, "blocking", False, True, Action.EAGER),
        (["fx", "eager"], None, "background", True, False, Action.EAGER),
        (["fx", "eager"], None, "blocking", True, False, Action.BUILD),
        (["fx", "eager"], program(False, True), "never", False, False, Action.REPLAY),
        (["hpu", "eager"], program(True, False), "blocking", False, False, Action.REPLAY),
        (["hpu", "eager"], program(True, True), "blocking", False, False, Action.RECHECK),
        (["eager"], None, "blocking", False, False, Action.EAGER),
    ],
)
def test_decide_chooses_and_changes_nothing(backends, capture, mode, is_building, has_tried, action):
    entry = GraphEntry(StageRecord("step", "1", "cpu", backends[0]), backends, set(), throttle := RecaptureThrottle())
    entry.thread = SimpleNamespace(has_failed=False) if is_building else None

    def state():
        return copy.deepcopy([entry.record, entry.backends, entry.logged, vars(entry.backoff), vars(throttle)])

    before = state()
    assert decide(entry, capture, CaptureConfig(mode), has_tried, 0, None)[0] is action
    assert state() == before


@pytest.mark.parametrize("precision", ["full", "mixed"])
@pytest.mark.parametrize("side", [16, 512])  # from a tape, and not
def test_a_replay_runs_code_of_at_most_eight_files(precision, side):
    runner, x = sdgraph.GraphRunner("cpu", strict=True, precision=precision), torch.randn(2, 16, side * 16, 16)
    wrapped, files = runner.wrap(network()), set()
    wrapped(x), wrapped(x)
    sys.setprofile(lambda frame, event, _: files.add(frame.f_code.co_filename))
    try:
        wrapped(x)
    finally:
        sys.setprofile(None)
    ours = {os.path.basename(file) for file in files if file.startswith(os.path.dirname(sdgraph.__file__))}
    assert runner.report()["stages"][0]["replays"] == 2
    assert "dispatch.py" in ours and len(ours) <= 8, sorted(ours)


def test_one_lowered_graph_can_be_bound_to_another_modules_weights():
    runner, x, first, second = sdgraph.GraphRunner("cpu", strict=True), torch.randn(2, 16, 16, 16), network(), network()
    wrapped, other = runner.wrap(first), runner.wrap(second)
    wrapped(x)
    (capture,) = runner._engine.programs.live()
    weights = WeightSet(other.__call__.module)
    rebound = GraphProgram(BoundGraph(capture.program.bound.graph, weights, capture.specialization.scalars))
    torch.testing.assert_close(rebound([x])[0], second(x), rtol=1e-4, atol=1e-4)
    torch.testing.assert_close(wrapped(x), first(x), rtol=1e-4, atol=1e-4)
