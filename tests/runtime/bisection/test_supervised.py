"""Backends that crash or hang their process, and `sdgraph diagnose`."""

import subprocess
import sys
from pathlib import Path

import pytest

import sdgraph
from sdgraph.api.options import ModelOptions
from sdgraph.reporting.events import BuildStarted
from sdgraph.reporting.faults import Conclusion
from sdgraph.runtime.specialization import Specialization
from sdgraph.runtime.trace.storage import graph_to_json
from sdgraph.workers import bisection
from sdgraph.workers.process import WorkerProcess
from tests import doubles, reference
from tests.doubles.gaudi import INTELS_TORCH
from tests.doubles.gpu import ILLEGAL_ADDRESS
from tests.running import Run

from .test_in_process import run

pytestmark = pytest.mark.slow


def bisect_in_workers(monkeypatch, has_hung, device="cpu", backend="faulty", variables=None):
    """Bisect the small network's graph as a supervisor would, and return the result and the number of processes."""
    graphs, trace = [], Specialization.trace
    with monkeypatch.context() as patch:
        patch.setattr(Specialization, "trace", lambda *arguments: graphs.append(trace(*arguments)) or graphs[-1])
        run(backend="fx", calls=1)
    build, processes = BuildStarted("Network", "", device, backend, "", False, graph_to_json(graphs[0].graph)), []
    search = bisection.SupervisedBisection(build, ModelOptions(), has_hung, timeout=200, seconds=400)
    return search.run(lambda: processes.append(WorkerProcess(variables or {}, False)) or processes[-1]), len(processes)


def test_a_hang_is_located_under_a_deadline_and_the_job_avoids_it(faulty, monkeypatch):
    monkeypatch.setattr(bisection, "_TRIAL_SECONDS", 2.0)
    monkeypatch.setattr(bisection, "_TRIAL_SECONDS_PER_OPERATOR", 0)
    faulty("hang", "aten.layer_norm", after="aten.transpose")
    result, processes = bisect_in_workers(monkeypatch, has_hung=True)
    (fault,) = result.faults
    assert (fault.operator, fault.module, fault.symptom) == ("aten.layer_norm", "attentions.0.norm", "hangs")
    assert result.conclusion is Conclusion.WORKED_AROUND and processes > 2 and result.trials <= 25
    stage, (fallback,) = run()  # this process would hang too, if it didn't know the fault
    assert (stage["backend"], stage["replays"], fallback["operator"]) == ("faulty", 2, "aten.layer_norm")


@pytest.mark.skipif(not doubles.simulated.AVAILABLE, reason="this torch can't register a device from Python")
def test_a_kernel_that_loses_the_card_is_located(monkeypatch):
    fault = {"at": "tanh", "message": ILLEGAL_ADDRESS, "times": None, "poisons": True}
    variables = doubles.environment("hpu", [fault], kernels=__file__, simulated=True, torch_version=INTELS_TORCH)
    monkeypatch.syspath_prepend(Path(doubles.__file__).with_name("gaudi_package"))  # a worker gets this process's path
    result, _ = bisect_in_workers(monkeypatch, False, "hpu", "hpu", variables)
    assert [(fault.operator, fault.workaround) for fault in result.faults] == [("aten.tanh", "on the CPU")]


def test_a_job_survives_a_crash_and_keeps_its_backend_and_its_picture(faulty, tmp_path):
    faulty("crash", "aten.embedding")  # only the text encoder has it, so one search is enough
    prompt, flags = "a red circle", ("--steps", 4, "--n_samples", 1, "--n_iter", 1, "--skip_grid", "--seed", 5)
    job = Run(tmp_path / "out", "--backend", "faulty", "--prompt", prompt, *flags).finish()
    (fallback,) = job.report["fallbacks"]
    assert (fallback["stage"], fallback["operator"]) == ("text_encoder", "aten.embedding")
    assert fallback["module"] == "encoders.0.token_embedding"
    assert {(stage["backend"], stage["captured_share"]) for stage in job.report["stages"]} == {("faulty", 1)}
    assert len(job.report["restarts"]) == 1 and "SIGSEGV" in job.report["fallbacks"][0]["error"]
    reference.assert_same_pictures(job.pictures, sdgraph.load(use_graph=False)(prompt, steps=4, seed=5))
    assert not any(prompt in file.read_text() for file in Path(job.report["fallbacks"][0]["reproducer"]).iterdir())


def test_diagnose_searches_again_without_a_budget_and_tries_the_script(faulty, tmp_path, monkeypatch):
    faulty("refuse", "aten.upsample_nearest2d")
    monkeypatch.setenv("SDGRAPH_BISECT_SECONDS", "1e-9")
    sdgraph.load(backend="faulty")("a red circle", steps=1)  # it gives up, and remembers that
    command = [sys.executable, "-m", "sdgraph", "diagnose", "--backend", "faulty", "--outdir", tmp_path / "out"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "100% on faulty" in done.stdout and "upsamplers.0" in done.stdout, done.stderr
    assert "the script fails, with status 1: " in done.stdout
    assert {file.name for file in (tmp_path / "out").glob("aten.upsample_nearest2d-*/*")} == {
        "reproduce.py",
        "report.md",
    }
