"""Whole pictures on the doubles and on the lazy device."""

import json
import os
import subprocess
import sys

import pytest
import torch
from PIL import Image

import sdgraph
from tests import doubles, reference
from tests.doubles import gaudi

MODEL = "sd2-v"
slow = pytest.mark.slow


@pytest.fixture
def load(checkpoint):
    def load(device, **options):
        options = {"precision": "fp32", "strict": True} | options
        return sdgraph.load(checkpoint(MODEL), reference.config(MODEL), device=device, **options)

    return load


def draw(pipe, name, **tolerances):
    case = reference.case(MODEL, name)
    reference.assert_same_pictures(
        pipe(**reference.options(MODEL, case)), reference.pictures(MODEL, case), **tolerances
    )


@pytest.mark.parametrize(
    "double, backend, top",
    [
        ("cuda", "auto", "cuda"),
        pytest.param("cuda", "cuda:plain", "cuda:plain", marks=slow),
        pytest.param("cuda", "compile", "compile", marks=slow),
        pytest.param("xpu", "auto", "xpu", marks=slow),
        pytest.param("mps", "auto", "fx", marks=slow),
        ("hpu", "auto", "hpu"),
        pytest.param("hpu", "hpu:plain", "hpu:plain", marks=slow),
        pytest.param("hpu-eager", "auto", "compile:hpu_backend", marks=slow),
        pytest.param("tt", "auto", "tt", marks=slow),
    ],
)
def test_reference_pictures_with_no_host_sync_in_the_loop(load, double, backend, top, monkeypatch):
    card = doubles.install(double, monkeypatch)
    pipe = load(doubles.device_of(double), backend=backend)
    draw(pipe, "ddim")
    draw(pipe, "ddim-prompt")
    loop = type(pipe._loop).sample

    def watched_loop(sampler, rows, conditioning, x, noise):
        card.events.clear()
        with card.watching_host_reads():
            result = loop(sampler, rows, conditioning, x, noise)
        events.extend(card.events)
        return result

    events = []
    monkeypatch.setattr(type(pipe._loop), "sample", watched_loop)
    pipe("another prompt", steps=3, scale=2, sampler="euler_a", height=64, width=64)
    waits = [event for event in events if event in ("sync", "host read", "capture")]
    if double == "tt":  # its tensors look like the host's, whose results are handed back at each step
        waits = list(set(waits))
    assert waits == ["host read"] and events[-1] == "host read"  # the final latents
    assert events.count("replay") == (0 if double in ("mps", "hpu-eager", "tt") else 3)
    reference.assert_ran_on(pipe.runner.report(), top)
    assert [stage["captures"] for stage in pipe.runner.report()["stages"]] == [1, 1, 1]


@slow
@pytest.mark.parametrize("device, dtype, mean", [("cuda", torch.float16, 1), ("hpu", torch.bfloat16, 5)])
def test_the_default_is_half_precision(load, device, dtype, mean, monkeypatch):
    doubles.install(device, monkeypatch)
    pipe = load(device, precision="auto")
    draw(pipe, "ddim", mean=mean, most=255)
    reference.assert_ran_on(pipe.runner.report(), device)
    assert pipe._model.unet.dtype == dtype


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=slow), "xpu", pytest.param("hpu", marks=slow)])
def test_out_of_memory_splits_the_batch_and_gives_the_same_pictures(load, device, monkeypatch):
    card = doubles.install(device, monkeypatch)
    pipe, convolutions = load(device, strict=False), (torch.conv2d, torch.ops.aten.conv2d.default)
    with card.refusing(lambda func, args: func in convolutions and len(args[0]) > 2):
        draw(pipe, "ddim-batch")
        with pytest.raises(sdgraph.CaptureError, match="out of memory|Allocation failed"):
            draw(load(device, backend="eager"), "ddim-batch")
    card.assert_clean()
    report = pipe.runner.report()
    assert {entry["kind"] for entry in report["fallbacks"]} == {"out_of_memory"}
    assert report["fallbacks"][-1]["to"].startswith("splitting the batch")
    assert [stage["backend"] for stage in report["stages"] if stage["stage"] == "unet_step"] == ["eager", device]


@slow
def test_on_the_lazy_device_nothing_compiles_after_the_first_picture_and_a_step_is_one_graph(load):
    from torch._lazy import metrics

    pipe = load("lazy")
    draw(pipe, "ddim")
    graphs = {}
    for steps, sampler, scale in [(3, "euler_a", 2), (7, "dpmpp_2m", 9.5)]:
        metrics.reset()
        pipe(f"{steps} steps", steps=steps, sampler=sampler, scale=scale, seed=steps, height=64, width=64)
        assert not metrics.counter_value("UncachedCompile")
        assert [name for name in metrics.counter_names() if name.startswith("aten::")] == []  # none ran on the host
        graphs[steps] = metrics.counter_value("CachedCompile")
    assert graphs[7] - graphs[3] == 4
    reference.assert_ran_on(pipe.runner.report(), "lazy")


@pytest.fixture
def habana_command(checkpoint, tmp_path):
    """Runs the command of Intel's example on the Gaudi double, and checks its picture."""

    def run(**double):
        case, report = reference.case(MODEL, "ddim"), tmp_path / "report.json"
        command = [sys.executable, "-m", "sdgraph", "txt2img", "--use_hpu_graph", "--device", "hpu", "--skip_grid"]
        command += ["--ckpt", checkpoint(MODEL), "--config", reference.config(MODEL), "--precision", "full"]
        command += ["--outdir", tmp_path, "--report", report, "--n_iter", 1, "--seed_mode", "stream"]
        for name in ("prompt", "H", "W", "steps", "scale", "seed", "n_samples"):
            command += [f"--{name}", case[name]]
        variables = {name: value for name, value in os.environ.items() if not name.startswith(("PT_HPU", "GC_KERNEL"))}
        variables |= doubles.environment("hpu", torch_version=gaudi.INTELS_TORCH, **double)
        done = subprocess.run(list(map(str, command)), env=variables, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        pictures = [Image.open(path) for path in tmp_path.glob("samples/*.png")]
        reference.assert_same_pictures(pictures, reference.pictures(MODEL, case))
        return done.stderr, json.loads(report.read_text())

    return run


@slow
def test_status_26_is_cured_when_the_kernel_library_is_in_its_usual_place(habana_command):
    log, report = habana_command(kernels=__file__)
    assert f"set it to {__file__}" in log
    reference.assert_ran_on(report, "hpu")


@slow
def test_status_26_without_the_library_names_the_fix_and_finishes_on_the_cpu(habana_command):
    log, report = habana_command()
    assert all(words in log for words in ("synStatus 26", "Set GC_KERNEL_PATH=", "THE CPU"))
    assert report["device"] == "cpu"
    assert [(entry["stage"], entry["kind"]) for entry in report["fallbacks"]] == [("device probe", "hpu_kernel_path")]


@slow
def test_status_26_in_lazy_mode_only_restarts_the_worker_in_eager_mode(habana_command):
    fault = {"at": "mark_step", "message": gaudi.STATUS_26, "times": None, "after": 1}  # the probe passes
    _, report = habana_command(kernels=__file__, faults=[fault])
    assert [entry["to"] for entry in report["fallbacks"]] == ["a new process"]
    assert report["device"] == "hpu" and report["stages"][-1]["backend"] == "compile:hpu_backend"
