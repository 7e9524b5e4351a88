"""Whole jobs on a device that isn't the CPU: as Gaudi in both modes, and as CUDA."""

import gc
import json

import numpy as np
import pytest
import torch
from PIL import Image

import sdgraph
from tests import doubles, oracle, reference
from tests.doubles import gaudi
from tests.doubles.gpu import ILLEGAL_ADDRESS
from tests.running import Run

pytestmark = pytest.mark.simulated

FIRST_BACKENDS = {"cuda": "cuda", "hpu": "hpu", "hpu-eager": "compile:hpu_backend"}
every_card = pytest.mark.parametrize("double", FIRST_BACKENDS)
INIT = Image.open(reference.FOLDER / "sd1" / "init.png").convert("RGB")


@pytest.fixture
def load(checkpoint):
    def load(model, double, **options):
        options = {"device": doubles.device_of(double), "precision": "fp32", "strict": True} | options
        return sdgraph.load(checkpoint(model), reference.config(model), **options)

    return load


def draw_case(pipe, model, name, **tolerances):
    case = reference.case(model, name)
    reference.assert_same_pictures(
        pipe(**reference.options(model, case)), reference.pictures(model, case), **tolerances
    )


def captures(runner):
    return [stage["captures"] for stage in runner.report()["stages"]]


def test_the_card_is_a_device_of_its_own(monkeypatch):
    silicon = doubles.simulate("hpu", monkeypatch).silicon
    x = torch.ones(256).to(silicon.device)
    with pytest.raises(RuntimeError, match="same device"):
        x + torch.ones(256)
    with pytest.raises(RuntimeError, match="more than 5 dimensions"):
        x.reshape(2, 2, 2, 2, 4, 4) * 2
    assert (x.device.type, x.sum().item(), x.cpu().sum(), silicon.used) == ("hpu", 256, 256, 1024)
    assert silicon.counts == {"uploads": 1, "downloads": 1, "host reads": 1}
    torch.nn.functional.scaled_dot_product_attention(*[x.reshape(1, 1, 16, 16)] * 3)
    assert silicon.card.count("math attention") == 1
    silicon.capacity = 2000
    with pytest.raises(RuntimeError, match="Allocation failed"):
        x * 2
    del x
    gc.collect()
    assert silicon.used == 0


@every_card
def test_txt2img_gives_the_reference_pictures_and_its_loop_reads_nothing(load, double, monkeypatch):
    card = doubles.simulate(double, monkeypatch)
    pipe, counts = load("sd2-eps", double), []
    for name in ("ddim", "ddim-prompt"):
        draw_case(pipe, "sd2-eps", name)
    pipe("a fox", steps=4, height=64, width=64, progress=lambda *_: counts.append(card.silicon.counts.copy()))
    assert len(counts) == 5 and counts[0] == counts[-1]
    reference.assert_ran_on(pipe.runner.report(), FIRST_BACKENDS[double])
    assert captures(pipe.runner) == [1, 1, 1] and not card.count("math attention")


@every_card
def test_sdxl_in_the_cards_default_precision(load, double, monkeypatch):
    card = doubles.simulate(double, monkeypatch)
    pipe = load("sdxl", double, precision="auto")
    draw_case(pipe, "sdxl", "euler", mean=1 if double == "cuda" else 5, most=255)
    reference.assert_ran_on(pipe.runner.report(), FIRST_BACKENDS[double])
    weight = pipe._model.unet.conv_in.weight
    assert (weight.device, weight.itemsize) == (card.silicon.device, 2)


@pytest.mark.parametrize("double", ["cuda", "hpu"])
def test_inpainting(load, double, monkeypatch):
    mask = Image.fromarray(np.tri(64, dtype=np.uint8) * 255)
    options = {"init_image": INIT, "mask": mask, "strength": 0.8, "sampler": "euler_a", "fast": True, "steps": 10}
    wanted = oracle.draw_ours(load("sd1", "cpu", use_graph=False), **options)
    doubles.simulate(double, monkeypatch)
    pipe = load("sd1", double)
    reference.assert_same_pictures(oracle.draw_ours(pipe, **options), wanted)
    reference.assert_ran_on(pipe.runner.report(), FIRST_BACKENDS[double])
    assert len(captures(pipe.runner)) == 5


@every_card
def test_a_lora_swap_captures_nothing(load, checkpoint, double, monkeypatch, tmp_path):
    stock, plain = oracle.pipeline("sd1", checkpoint("sd1")), load("sd1", "cpu", use_graph=False)
    first, second = (oracle.write_lora(stock, tmp_path / f"{seed}.safetensors", seed) for seed in (0, 1))
    doubles.simulate(double, monkeypatch)
    pipe, pictures = load("sd1", double), []
    for loras in ([], [first], [(second, 0.5)], []):
        pipe.set_loras(loras), plain.set_loras(loras)
        pictures += oracle.draw_ours(pipe, steps=2)
        reference.assert_same_pictures(pictures[-1:], oracle.draw_ours(plain, steps=2))
    assert all(reference.levels_apart(a, b).mean() > 1 for a, b in zip(pictures, pictures[1:], strict=False))
    reference.assert_ran_on(pipe.runner.report(), FIRST_BACKENDS[double])
    assert captures(pipe.runner) == [1, 1, 1]


@pytest.mark.parametrize(
    "double, dtype",
    [("cuda", torch.bfloat16), ("hpu", torch.float32), ("hpu", torch.bfloat16), ("hpu-eager", torch.float32)],
    ids=str,
)
def test_accelerate(checkpoint, double, dtype, monkeypatch):
    card = doubles.simulate(double, monkeypatch)
    pipe = oracle.pipeline("sd2-v", checkpoint("sd2-v")).to(card.silicon.device, dtype)
    wanted = oracle.draw(pipe)
    runner = sdgraph.accelerate(pipe, strict=True, **({"device": "cuda"} if double == "cuda" else {}))
    card.events.clear()
    reference.assert_same_pictures(oracle.draw(pipe), wanted, *(() if dtype == torch.float32 else (5, 255)))
    reference.assert_ran_on(runner.report(), FIRST_BACKENDS[double])
    assert not card.count("math attention")
    sdgraph.decelerate(pipe)
    reference.assert_same_pictures(oracle.draw(pipe), wanted, 0, 0)
    assert card.live_graphs == 0


@every_card
def test_eviction_frees_memory_and_spares_the_other_graphs(double, monkeypatch):
    silicon = doubles.simulate(double, monkeypatch).silicon
    plain, pipe = (sdgraph.load(device=d, precision="fp32", strict=True, use_graph=d != "cpu") for d in ("cpu", "auto"))
    pipe.runner._engine.programs._limit, used = 4, []
    for size in (64, 128, 64, 128):
        options = {"steps": 2, "height": size, "width": size}
        reference.assert_same_pictures(pipe(**options), plain(**options))
        gc.collect()
        used.append(silicon.used)
    reference.assert_ran_on(pipe.runner.report(), FIRST_BACKENDS[double])
    assert captures(pipe.runner) == [1, 2, 2, 2, 2] and used[3] == used[1]


@pytest.mark.parametrize("backend", ["hpu:plain", "eager"])
def test_gaudis_fallback_backends_fuse_attention_too(load, backend, monkeypatch):
    card = doubles.simulate("hpu", monkeypatch)
    pipe = load("sd2-v", "hpu", backend=backend)
    draw_case(pipe, "sd2-v", "ddim")
    assert {stage["backend"] for stage in pipe.runner.report()["stages"]} == {backend}
    assert card.softmax_modes == {"None"} and not card.count("math attention")


@pytest.mark.parametrize("double, backend", [("hpu", "auto"), ("hpu", "hpu:plain"), ("hpu-eager", "auto")])
def test_a_second_start_on_gaudi_traces_and_checks_nothing(double, backend, monkeypatch, empty_cache):
    doubles.simulate(double, monkeypatch)
    wanted = sdgraph.load(backend=backend, strict=True)(steps=2)
    monkeypatch.setattr("sdgraph.runtime.check.EagerRun.expected", None)
    pipe = sdgraph.load(backend=backend, strict=True)
    reference.assert_same_pictures(pipe(steps=2), wanted, 0, 0)
    assert [stage["check"] for stage in pipe.runner.report()["stages"]] == ["cached"] * 3
    assert "traced" not in [stage["graph"] for stage in pipe.runner.report()["stages"]]


def command(tmp_path, double, *flags, **settings):
    """Return the finished run, and the variables of each worker that it started."""
    journal = tmp_path / "journal"
    variables = doubles.environment(double, simulated=True, journal=journal, kernels=__file__, **settings)
    run = Run(tmp_path / "out", "--device", double, *flags, variables=variables).finish()
    return run, [json.loads(line) for line in journal.read_text().splitlines()]


@pytest.mark.parametrize("torch_version, backend", [(gaudi.INTELS_TORCH, "hpu"), ("2.13.0+cpu", "compile:hpu_backend")])
def test_the_gaudi_examples_command_runs_on_the_first_backend(checkpoint, tmp_path, torch_version, backend):
    flags = ["--prompt", "a professional photograph of an astronaut riding a horse", "--use_hpu_graph", "--strict"]
    flags += ["--ckpt", checkpoint("sd2-v"), "--config", reference.config("sd2-v"), "--steps", 2]
    run, _ = command(
        tmp_path, "hpu", *flags, "--H", 256, "--W", 256, "--n_samples", 1, "--n_iter", 3, torch_version=torch_version
    )
    reference.assert_ran_on(run.report, backend)
    assert [picture.size for picture in run.pictures] == [(256, 256)] * 3 and run.report["device"] == "hpu"


SMALL_JOB = ["--use_graph", "--precision", "fp32", "--steps", 8, "--n_samples", 1, "--n_iter", 2]
LOST_GAUDI = "[Rank:0] FATAL ERROR :: MODULE:PT_LAZY Exception in Launch thread..."
DEBUGGING, LAZY, EAGER = {"ENABLE_CONSOLE": "true"}, {"PT_HPU_LAZY_MODE": "1"}, {"PT_HPU_LAZY_MODE": "0"}


@pytest.mark.parametrize(
    "double, torch_version, message, variables, backend",
    [
        ("cuda", None, ILLEGAL_ADDRESS, [{}, {"CUDA_LAUNCH_BLOCKING": "1"}, {}], "cuda"),
        ("hpu", gaudi.INTELS_TORCH, LOST_GAUDI, [LAZY, EAGER], "compile:hpu_backend"),
        ("hpu", "2.13.0+cpu", LOST_GAUDI, [EAGER, EAGER | DEBUGGING, EAGER], "compile:hpu_backend"),
    ],
    ids=list(FIRST_BACKENDS),
)
def test_a_poisoned_context_costs_no_picture_and_debug_switches_do_not_stay(
    tmp_path, double, torch_version, message, variables, backend
):
    poison = {"at": "sin", "message": message, "after": 9, "poisons": True}  # each step embeds its time once
    run, workers = command(tmp_path, double, *SMALL_JOB, faults=[poison], torch_version=torch_version)
    plain = sdgraph.load(device="cpu", use_graph=False)
    reference.assert_same_pictures(run.pictures, [plain(steps=8, seed=seed)[0] for seed in (42, 43)])
    assert workers == variables
    (restart,) = run.report["restarts"]
    assert "lost its device" in restart["error"] and "unet_step, step" in restart["error"]
    assert {(stage["device"], stage["backend"]) for stage in run.report["stages"]} == {(double, backend)}
