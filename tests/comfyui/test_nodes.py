"""The nodes, against the stand-in for ComfyUI in tests/doubles/comfyui."""

import gc
import json
import os
import re
import subprocess
import sys
import weakref
from pathlib import Path

import pytest
import torch

import sdgraph
from sdgraph.runtime.passes import low_rank
from tests.comfyui.conftest import STAND_IN
from tests.doubles.offloading import simulate_card

ROOT = Path(__file__).parents[2]
pytestmark = pytest.mark.usefixtures("empty_cache")


def accelerate(host, given, kind="", precision="full"):
    node = host.nodes.NODE_CLASS_MAPPINGS[f"SdgraphAccelerate{kind}"]()
    (name,) = node.INPUT_TYPES()["required"]
    return getattr(node, node.FUNCTION)(**{name: given}, precision=precision, unique_id="7")[0]


def runner_of(patcher):
    return patcher.callbacks["detach", "sdgraph"].__self__.runner


def replays(patcher):
    return sum(row["replays"] for stage in runner_of(patcher).report()["stages"] for row in stage["blocks"])


def lora(seed):
    generator = torch.Generator().manual_seed(seed)
    pairs = ([torch.randn(shape, generator=generator) / 8 for shape in ((576, 4), (4, 192))] for _ in range(4))
    return {f"diffusion_model.blocks.{index}.qkv": tuple(pair) for index, pair in enumerate(pairs)}


def assert_as_stock(host, model, precision="full", **settings):
    """Return the accelerated patcher, after checking its latents and that its blocks were replayed."""
    wanted, fast = host.sd.sample(model, **settings), accelerate(host, model, precision=precision)
    before = replays(fast)
    got = host.sd.sample(fast, **settings)
    assert (got - wanted).norm() / wanted.norm() < (1e-5 if precision == "full" else 2e-3)
    assert replays(fast) - before >= 3 * settings.get("steps", 6)
    return fast


@pytest.mark.parametrize("precision", ["full", "auto"])
def test_new_seeds_steps_and_loras_need_no_trace(host, traces, precision):
    model = host.sd.load_model()
    fast = assert_as_stock(host, model, precision)
    (stage,) = runner_of(fast).report()["stages"]
    assert stage["captured_share"] == 1 and not runner_of(fast).report()["fallbacks"]
    assert "100% captured" in host.texts["7"] and "4 Block" in host.texts["7"]
    traces.clear()
    assert_as_stock(host, model, precision, seed=1, steps=4)
    for seed, strength in ((1, 1.0), (1, 0.5), (2, 1.0)):
        assert_as_stock(host, model.with_lora(lora(seed), strength), precision)
    assert not traces


def test_a_second_run_builds_nothing(host):
    fast = assert_as_stock(host, host.sd.load_model())
    (before,) = runner_of(fast).report()["stages"]
    host.sd.sample(fast.clone())
    (after,) = runner_of(fast).report()["stages"]
    assert (after["captures"], after["rebinds"]) == (before["captures"], 0)


@pytest.mark.parametrize("form", ["fp8", "subclass", "low vram"])
def test_small_weights_stay_small_and_a_new_strength_needs_no_trace(host, traces, monkeypatch, form):
    side_paths, add = [], low_rank._add_side_path
    monkeypatch.setattr(low_rank, "_add_side_path", lambda *arguments: side_paths.append(add(*arguments)))
    model = host.sd.load_model()
    model.is_low_on_memory = form == "low vram"
    for block in model.model.diffusion_model.blocks if form != "low vram" else ():
        for layer in block.children():
            small = layer.weight.to(torch.float8_e4m3fn) if form == "fp8" else host.networks.Int8Weight.of(layer.weight)
            layer.weight = torch.nn.Parameter(small, requires_grad=False)
    fast = assert_as_stock(host, model.with_lora(lora(1), 1.0))
    report = runner_of(fast).report()
    assert not report["fallbacks"] and report["packed_bytes"] < model.loaded_size() / 10
    assert bool(side_paths) == (form != "fp8")
    traces.clear()
    for seed, strength in ((1, 0.5), (2, -0.25)):
        assert_as_stock(host, model.with_lora(lora(seed), strength))
    assert not traces


@pytest.mark.simulated
def test_weights_that_stay_on_the_host_are_not_kept_on_the_card(host, monkeypatch):
    simulate_card(monkeypatch)
    model = host.sd.load_model("card:0")
    fast = assert_as_stock(host, model)
    report = runner_of(fast).report()
    assert not report["fallbacks"] and not report["packed_bytes"] and report["stages"][0]["recorded"] is False


def test_a_patch_inside_one_block_costs_only_that_block_a_trace(host, traces):
    model = host.sd.load_model()

    def perturbed(scale):
        patched = model.clone()
        patched.model_options["transformer_options"]["patches_replace"] = {2: lambda q, k, v, extras: v * scale}
        return patched

    assert not runner_of(assert_as_stock(host, perturbed(1.0))).report()["fallbacks"]
    traces.clear()
    assert_as_stock(host, perturbed(2.0))
    assert traces == ["Block"]


def test_a_patch_that_records_attention_runs_on_every_step_and_the_node_says_why(host):
    model, seen = host.sd.load_model(), []

    def recording(q, k, v, extras):
        seen.append(float(extras["sigmas"]))
        return v

    model.model_options["transformer_options"]["patches_replace"] = {1: recording}
    assert_as_stock(host, model)
    assert seen[6:] == seen[:6] and len(set(seen)) == 6
    assert re.search("Block fell back .*changes recording.seen.*\n  Cause: .+\n  Fix: .+", host.texts["7"])


def test_other_nodes_wrappers_and_skipped_layers_still_work(host):
    model, calls = host.sd.load_model(), []

    def wrapper(executor, *args):
        calls.append(None)
        return executor(*args) * 1.5

    model.model_options["transformer_options"]["skipped"] = [1]
    model.add_wrapper_with_key("apply model", "before", wrapper)
    fast = accelerate(host, model)
    for patcher in (model, fast):
        patcher.add_wrapper_with_key("apply model", "after", wrapper)
    torch.testing.assert_close(host.sd.sample(fast), host.sd.sample(model))
    assert len(calls) == 24 and replays(fast) >= 12


def test_a_hook_lora_on_a_third_of_a_weight_is_followed_without_prepacking_at_every_step(host):
    model = host.sd.load_model()
    keys, signs = model.model.diffusion_model.blocks[0].qkv.weight.data[192:384], iter([1, -1] * 100)
    fast = assert_as_stock(host, model, "auto", steps=8, before_step=lambda: keys.add_(next(signs) / 64))
    checks = runner_of(fast).report()["start_seconds"]["check"]
    host.sd.sample(fast, steps=8, before_step=lambda: keys.add_(next(signs) / 64))
    assert runner_of(fast).report()["start_seconds"]["check"] == checks


def test_comfyuis_globals_are_followed(host):
    model = host.sd.load_model()
    fast = assert_as_stock(host, model)
    host.networks.gate = 0.5
    torch.testing.assert_close(host.sd.sample(fast), host.sd.sample(model))
    calls = []
    host.attention.optimized_attention = lambda q, k, v: (calls.append(None), v)[1]  # another node's patch
    torch.testing.assert_close(host.sd.sample(fast), host.sd.sample(model))
    assert len(calls) >= 48 and "optimized_attention" in host.texts["7"]
    calls.clear()
    host.sd.sample(fast)
    assert len(calls) == 24


@pytest.mark.parametrize("event", ["unload", "partial unload", "node removed"])
def test_comfyui_counts_and_frees_what_the_node_holds(host, event):
    model = host.sd.load_model()
    fast = assert_as_stock(host, model.with_lora(lora(1), 1.0), "auto").clone()
    host.sd.sample(fast)
    merged = weakref.ref(model.model.diffusion_model.blocks[0].qkv.weight)
    packed = runner_of(fast).report()["packed_bytes"]
    assert packed > 0 and fast.loaded_size() == model.loaded_size() + packed
    if event == "partial unload":
        assert fast.partially_unload("cpu", packed - 1) == packed
    else:
        host.memory.unload_all() if event == "unload" else host.sd.sample(model)
        gc.collect()
        assert merged() is None
    assert runner_of(fast).report()["packed_bytes"] == 0 and fast.loaded_size() == model.loaded_size()


def test_a_workflow_without_the_node_runs_none_of_sdgraph(host):
    model = host.sd.load_model()
    wanted = host.sd.sample(model)
    count = replays(fast := assert_as_stock(host, model, "auto"))
    assert torch.equal(host.sd.sample(model), wanted) and replays(fast) == count
    assert not (model.wrappers or model.callbacks or model.model_options["transformer_options"])


def test_a_deleted_model_is_freed(host):
    model = host.sd.load_model()
    assert_as_stock(host, model)
    weight, patcher = weakref.ref(next(model.model.parameters())), weakref.ref(assert_as_stock(host, model))
    host.memory.unload_all()
    assert patcher() is None  # without the garbage collector, or ComfyUI would report a leak
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("when", ["in a trace", "between replays"])
def test_cancel_stops_within_the_step(host, monkeypatch, when):
    model, steps = host.sd.load_model(), []
    fast = accelerate(host, model)
    with monkeypatch.context() as patch, pytest.raises(host.memory.Cancelled):
        if when == "in a trace":
            trace = sdgraph.runtime.specialization.trace
            cancelling = lambda *args: (setattr(host.memory, "is_cancelled", True), trace(*args))[1]  # noqa: E731
            patch.setattr(sdgraph.runtime.specialization, "trace", cancelling)
            host.sd.sample(fast, before_step=lambda: steps.append(None))
        host.sd.sample(fast)
        host.sd.sample(fast, before_step=lambda: (steps.append(None), setattr(host.memory, "is_cancelled", True)))
    assert len(steps) == 1
    assert not runner_of(assert_as_stock(host, model)).report()["fallbacks"]


@pytest.mark.parametrize("kind", ["VAE", "CLIP"])
def test_the_vae_and_the_text_encoder(host, kind):
    stock, x = getattr(host.sd, kind)(), torch.randn(1, 64, 192)
    wanted, fast = stock.run(x), accelerate(host, accelerate(host, stock, kind), kind)
    fast = fast.clone() if kind == "CLIP" else fast  # as a later node does
    for _ in range(3):
        torch.testing.assert_close(fast.run(x), wanted)
    count = replays(fast.patcher)
    assert count >= 5 and "100% captured" in host.texts["7"]
    assert torch.equal(stock.run(x), wanted) and replays(fast.patcher) == count


def test_a_new_controlnet_strength_needs_no_trace(host, traces):
    model, stock = host.sd.load_model(), host.sd.ControlNet()
    fast = accelerate(host, stock, "ControlNet")
    for stock.strength in (1.0, 0.5):
        traces.clear()
        (applied := fast.copy()).strength = stock.strength
        torch.testing.assert_close(host.sd.sample(model, control=applied), host.sd.sample(model, control=stock))
    assert not traces and replays(fast.control_model_wrapped) > 40
    assert not runner_of(fast.control_model_wrapped).report()["fallbacks"]


def test_what_can_not_be_accelerated_is_passed_on_with_the_reason(host):
    model = host.sd.load_model("meta")
    assert accelerate(host, model) is model and host.texts["7"].startswith("Not accelerated: ")
    adapter = object()
    assert accelerate(host, adapter, "ControlNet") is adapter and "no model" in host.texts["7"]


_START = """
import importlib.util, json, sys, torch
for name in ("diffusers", "transformers", "open_clip", "omegaconf", "click", "gguf"):
    sys.modules[name] = None  # the node's requirements don't include these
sys.path += sys.argv[2:]
import comfy.sd, folder_paths
spec = importlib.util.spec_from_file_location("custom_nodes_x_sdgraph", sys.argv[1])
spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
torch.manual_seed(0)
with torch.inference_mode():
    (fast,) = module.NODE_CLASS_MAPPINGS["SdgraphAccelerate"]().run(model=comfy.sd.load_model())
    comfy.sd.sample(fast)
print(json.dumps(fast.callbacks["detach", "sdgraph"].__self__.runner.report()))
"""


@pytest.mark.slow
def test_a_clone_in_custom_nodes_loads_and_its_second_start_needs_no_trace(tmp_path):
    def start(*more_paths):
        command, variables = (
            [sys.executable, "-c", _START, ROOT / "__init__.py", *more_paths],
            {"PYTHONPATH": str(STAND_IN)},
        )
        output = subprocess.run(command, cwd=tmp_path, env=os.environ | variables, stdout=subprocess.PIPE, check=True)
        (stage,) = (report := json.loads(output.stdout))["stages"]
        assert not report["fallbacks"] and stage["captured_share"] == 1
        return stage["graph"], stage["check"], stage["blocks"][-1]["backend"]

    assert start(STAND_IN) == ("traced", "passed", "fx")  # ComfyUI's first start puts its folder on the path twice
    assert start() == ("cache", "cached", "fx")


def test_the_installation_files_agree(host):
    assert f'version = "{sdgraph.__version__}"' in (ROOT / "pyproject.toml").read_text()
    wanted = [line for line in (ROOT / "requirements.txt").read_text().splitlines() if not line.startswith("#")]
    assert set(wanted) <= set((ROOT / "setup.cfg").read_text().split()) and not any("torch" in one for one in wanted)
    workflow = json.loads((ROOT / "example_workflows" / "sdgraph text to image.json").read_text())
    ours = {node["type"] for node in workflow["nodes"] if node["type"].startswith("Sdgraph")}
    assert ours == set(host.nodes.NODE_CLASS_MAPPINGS) - {"SdgraphAccelerateControlNet"}
