"""The real command line, worker and all."""

import json
import subprocess
import sys

import pytest

from tests import reference
from tests.running import Run


def reference_flags(checkpoint, name, case):
    return [
        "--ckpt",
        checkpoint(name),
        "--config",
        reference.config(name),
        *case["flags"],
        "--seed_mode",
        "stream",
        "--precision",
        "full",
    ]


def sdgraph(*flags, status=0):
    done = subprocess.run([sys.executable, "-m", "sdgraph", *map(str, flags)], capture_output=True, text=True)
    assert done.returncode == status, done.stderr
    return done


def test_the_script_gives_the_reference_picture_through_graphs(checkpoint, tmp_path):
    case = reference.case("sd2-v", "ddim")
    run = Run(tmp_path / "out", *reference_flags(checkpoint, "sd2-v", case), "--use_hpu_graph").finish()
    reference.assert_same_pictures(run.pictures, reference.pictures("sd2-v", case))
    reference.assert_ran_on(run.report, "fx")
    assert run.report["workers"] == [{"device": "cpu", "images": 1}]
    phases = run.report["start_seconds"]
    assert list(phases) == ["import", "load", "trace", "pack", "check"] and all(phases.values())
    assert run.report["seconds"] > sum(phases.values()) and "1/1 pictures" in run.log


@pytest.mark.slow
def test_the_img2img_script_gives_the_reference_picture(checkpoint, tmp_path):
    case = reference.case("sd1", "img2img")
    flags = ["--ckpt", checkpoint("sd1"), "--config", reference.config("sd1"), "--use_graph", "--precision", "full"]
    flags += ["--prompt", case["prompt"], "--init-img", reference.FOLDER / "sd1" / "init.png", "--strength", 0.6]
    flags += ["--ddim_steps", 10, "--scale", 7.5]
    run = Run(tmp_path / "out", *flags, script="img2img.py").finish()
    reference.assert_same_pictures(run.pictures, reference.pictures("sd1", case))
    reference.assert_ran_on(run.report, "fx")


@pytest.mark.slow
def test_without_a_compiler_it_falls_back_or_under_strict_fails(checkpoint, tmp_path, empty_cache):
    case = reference.case("sd2-v", "ddim")
    flags = [*reference_flags(checkpoint, "sd2-v", case), "--backend", "compile"]
    variables = {"CXX": "/nonexistent", "CC": "/nonexistent", "TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "inductor")}
    run = Run(tmp_path / "out", *flags, variables=variables).finish()
    reference.assert_same_pictures(run.pictures, reference.pictures("sd2-v", case))
    moves = [(entry["from"], entry["to"], entry["kind"]) for entry in run.report["fallbacks"]]
    assert moves == [("compile", "fx", "compile_toolchain_missing")] * 3
    assert "unet_step [" in run.log and "fix:" in run.log
    strict = Run(tmp_path / "strict", *flags, "--strict", variables=variables).finish(1)
    assert "--strict forbids" in strict.log and not strict.pictures


@pytest.mark.slow
def test_warmup_fills_the_cache_and_cache_clears_it(tmp_path, empty_cache):
    sdgraph("warmup", "64x64x2", "--device", "cpu")
    assert "unet_step" in sdgraph("cache").stdout
    (tmp_path / "p.txt").write_text("a red circle\n" * 3)
    flags = ["--use_graph", "--H", 64, "--W", 64, "--n_samples", 2, "--n_iter", 1, "--from-file", tmp_path / "p.txt"]
    report = Run(tmp_path / "out", *flags, "--steps", 4).finish().report
    reference.assert_ran_on(report, "fx")
    stages = report["stages"]
    assert [(stage["graph"], stage["check"], stage["captures"]) for stage in stages] == [("cache", "cached", 1)] * 3
    (empty_cache / "mine.txt").write_text("not sdgraph's")
    sdgraph("cache", "clear")
    assert [path.name for path in empty_cache.rglob("*") if path.is_file()] == ["mine.txt"]


@pytest.mark.slow
def test_bench_measures_and_the_operator_counts_hold(tmp_path):
    golden = tmp_path / "golden.json"
    flags = ["bench", "--device", "cpu", "--precision", "full", "--steps", 2, "--repeats", 1]
    eager, fx = json.loads(sdgraph(*flags, "--backends", "eager,fx", "--json", "--save-golden", golden).stdout)[
        "results"
    ]
    assert eager["stages"]["unet_step"]["seconds"] > 0 and fx["peak_memory_bytes"] > 1e8 and not fx["fallbacks"]
    caps = {"text_encoder": (45, 20_000), "unet_step": (450, 130_000), "vae_decode": (65, 25_000)}
    for name, (operators, size) in caps.items():
        stage = fx["stages"][name]
        assert 0 < stage["operators"] <= operators and 0 < stage["artifact_bytes"] <= size, (name, stage)
        assert 0 <= stage["error_against_eager"] < 1e-5
    data = json.loads(golden.read_text())
    next(entry for key, entry in data["entries"].items() if key.endswith("fx"))["unet_step"]["operators"] //= 2
    golden.write_text(json.dumps(data))
    done = sdgraph(*flags, "--backends", "fx", "--golden", golden, "--tolerance", 1e6, status=1)
    assert "whole image" in done.stdout and done.stderr.count("fx unet_step: operators") == 1
