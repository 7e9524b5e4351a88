"""Weights that stay in their file, and `--max_memory`."""

import re
import sys
from dataclasses import replace

import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph.host.memory_plan import MemoryPlan
from sdgraph.models import mapped_layers
from sdgraph.runtime.weights.weight import release_pages
from tests import oracle, reference

SIZE = {"steps": 2, "height": 64, "width": 64}


@pytest.mark.skipif(sys.platform != "linux", reason="it reads Linux's page table")
def test_only_pages_that_the_file_still_holds_are_released(tmp_path):
    def resident():
        return sum(part.rss for part in psutil.Process().memory_maps() if part.path.endswith("w.safetensors"))

    values = torch.arange(1 << 22, dtype=torch.float32)
    save_file({"w": values}, tmp_path / "w.safetensors")
    mapped, own = load_file(tmp_path / "w.safetensors")["w"], values.clone()
    assert torch.equal(mapped, values) and resident() >= values.nbytes
    release_pages(mapped), release_pages(own)
    assert resident() < values.nbytes / 2 and torch.equal(mapped, values) and torch.equal(own, values)
    mapped.data[1 << 21] = values[1 << 21] = -1
    release_pages(mapped)
    assert torch.equal(mapped, values)


@pytest.mark.slow
def test_a_half_file_keeps_no_float32_copy_and_gives_the_same_pictures(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr(mapped_layers, "_FEWEST_VALUES", 4096)
    half = tmp_path / "half.safetensors"
    save_file({key: value.half() for key, value in reference.state_dict("sd1").items()}, half)
    lora = oracle.write_lora(oracle.pipeline("sd1", checkpoint("sd1")), tmp_path / "lora.safetensors")
    options = {"config": reference.config("sd1"), "device": "cpu", "precision": "full", "strict": True}
    fast, plain = sdgraph.load(half, **options), sdgraph.load(half, use_graph=False, **options)
    stored = [sum(weight.nbytes for weight in pipe._model.unet.parameters()) for pipe in (fast, plain)]
    assert stored[0] < 0.6 * stored[1]
    for change in (
        lambda _: None,
        lambda pipe: pipe.set_loras([lora]),
        lambda pipe: pipe.load_weights(checkpoint("sd1")),
    ):
        change(fast), change(plain)
        reference.assert_same_pictures(fast(**SIZE), plain(**SIZE))
    for ours, theirs in zip(fast._model.unet.parameters(), plain._model.unet.parameters(), strict=True):
        assert torch.equal(ours, theirs)
    reference.assert_ran_on(fast.runner.report(), "fx")
    assert {stage["arithmetic"] for stage in fast.runner.report()["stages"]} == {"float32"}


def test_an_impossible_limit_is_refused_with_the_smallest_that_would_do(monkeypatch):
    used = psutil.Process().memory_info()
    monkeypatch.setattr(psutil.Process, "memory_info", lambda self: used)
    with pytest.raises(sdgraph.InputError, match="the smallest that would do is") as refusal:
        sdgraph.load(device="cpu", max_memory=0.2)(steps=1)
    least = float(re.findall(r"[\d.]+", str(refusal.value))[-1])
    with pytest.raises(sdgraph.InputError, match="too little"):
        sdgraph.load(device="cpu", max_memory=least - 0.2)(steps=1)
    pipe = sdgraph.load(device="cpu", precision="full", strict=True, max_memory=least)
    reference.assert_same_pictures(pipe(steps=2), sdgraph.load(device="cpu", use_graph=False)(steps=2))
    reference.assert_ran_on(pipe.runner.report(), "fx")


@pytest.mark.parametrize("value", [0, -1, float("nan"), float("inf"), "4"])
def test_a_limit_must_be_a_positive_number(value):
    with pytest.raises(sdgraph.InputError, match="positive number of gigabytes"):
        sdgraph.load(max_memory=value)


def test_a_tight_limit_packs_less_then_splits_the_batch_then_tiles_and_only_for_that_request(caplog):
    pipe = sdgraph.load(device="cpu", precision="full", strict=True, max_memory=1000)
    budget, request = pipe._budget, {"steps": 1, "height": 320, "width": 320, "n_samples": 2}
    whole = MemoryPlan(batch_limit=2)
    budget._gigabytes = (budget._need(replace(whole, tiles_vae=True), 320 * 320) + 1e3) / 1e9
    assert len(pipe(**request)) == 2 and "works in tiles" in caplog.text
    assert pipe.runner.report()["stages"][-1]["backend"] == "eager"
    reference.assert_same_pictures(pipe(steps=2), sdgraph.load(device="cpu", use_graph=False)(steps=2))
    assert pipe.runner.report()["stages"][-1]["backend"] == "fx"
    budget._gigabytes = (budget._need(MemoryPlan(batch_limit=40), 64 * 64) + 1e3) / 1e9
    plan = budget.fit(MemoryPlan(), 64, 64, 64)
    assert (plan.batch_limit, plan.tiles_vae) == (40, False) and plan.packed_limit < 2e3


def test_under_a_limit_old_graphs_are_dropped_and_no_activations_are_kept(monkeypatch):
    monkeypatch.setattr("sdgraph.runtime.cache._MOST_OPERATORS", 1000)
    pipe = sdgraph.load(device="cpu", precision="full", strict=True, max_memory=1000)
    for width in (32, 64, 96, 128):
        pipe(steps=1, width=width, height=32)
    report = pipe.runner.report()
    reference.assert_ran_on(report, "fx")
    assert len(pipe._engine.programs.live()) <= 6 < len(report["stages"])
    assert not any(stage.get("taped") for stage in report["stages"])
