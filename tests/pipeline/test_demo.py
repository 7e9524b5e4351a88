"""The bundled model, and what only trained weights can show."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch

import sdgraph
from sdgraph.host.paths import bundled
from sdgraph.models.prediction import observed_prediction
from tests import reference
from tests.running import ROOT
from training import judge, scenes


@pytest.fixture(scope="module")
def pipe():
    return sdgraph.load(device="cpu", strict=True)


def test_the_judge_knows_true_scenes_and_refuses_others():
    rng = random.Random(1)
    for scene in (scenes.random_scene(rng) for _ in range(40)):
        picture = scenes.draw(scene, 128)
        assert judge.describe(picture) == (scene.colour, scene.shape, scene.background)
        assert judge.describe(picture.resize((128, 64))) is None
    assert judge.describe(np.random.default_rng(0).integers(0, 256, (128, 128, 3))) is None


def test_it_draws_what_is_asked(pipe):
    assert judge.accuracy(judge.draw_all(pipe, 24, first_seed=500, steps=20)) >= 0.9
    reference.assert_ran_on(pipe.runner.report(), "fx")
    assert bundled("ckpt", "demo.safetensors").stat().st_size <= 20e6


@pytest.mark.slow
def test_on_48_seeds_exact_and_fast_reach_90_percent_and_fast_beats_fewer_steps(pipe):
    exact, fast = (judge.draw_all(pipe, 48, first_seed=20_000, fast=fast) for fast in (False, True))
    assert min(judge.accuracy(exact), judge.accuracy(fast)) >= 0.9
    fewer = judge.draw_all(pipe, 48, first_seed=20_000, steps=25)

    def distance(pictures):
        pairs = zip(pictures, exact, strict=True)
        return np.mean([np.log(np.square(reference.levels_apart(*pair)).mean()) for pair in pairs])

    assert distance(fast) < distance(fewer)
    reference.assert_ran_on(pipe.runner.report(), "fx")


def test_fast_calls_the_unet_for_20_of_50_steps():
    pipe = sdgraph.load(device="cpu", use_graph=False)
    assert judge.describe(pipe(fast=True)[0]) == ("red", "circle", "white")
    calls = {stage["stage"]: stage["eager_calls"] for stage in pipe.runner.report()["stages"]}
    assert (calls["unet_step"], calls["forecast_step"]) == (20, 30)


@pytest.mark.slow
@pytest.mark.parametrize("precision", ["fp16", "bf16"])
def test_half_precision_draws_the_same_things(precision):
    pipe = sdgraph.load(device="cpu", precision=precision, strict=True)
    prompts = [judge.prompt_for(*caption) for caption in judge.CAPTIONS[::7]]
    assert [judge.describe(pipe(prompt, steps=10)[0]) for prompt in prompts] == judge.CAPTIONS[::7]
    reference.assert_ran_on(pipe.runner.report(), "fx")


def test_a_prompt_without_its_words_gets_a_warning(caplog):
    pipe = sdgraph.load(device="cpu", use_graph=False)
    pipe("a Blue thing", steps=1)
    assert not caplog.text
    pipe("an astronaut", steps=1)
    assert "knows none of the words" in caplog.text


def test_a_v_model_with_an_eps_yaml_is_refused(tmp_path):
    config = bundled("configs", "demo.yaml").read_text().replace("parameterization: v", "parameterization: eps")
    (tmp_path / "eps.yaml").write_text(config)
    with pytest.raises(sdgraph.InputError, match="looks like a v-prediction model, but the yaml says eps"):
        sdgraph.load(bundled("ckpt", "demo.safetensors"), tmp_path / "eps.yaml", device="cpu")


def test_an_eps_model_is_told_from_a_v_model_and_an_untrained_one_is_taken_for_neither(checkpoint):
    model = sdgraph.load(device="cpu")._model

    def as_eps(module, inputs, output):
        kept = torch.tensor(model.alphas_cumprod).float()[inputs[1]].view(-1, 1, 1, 1)
        output.sample = kept.sqrt() * output.sample + (1 - kept).sqrt() * inputs[0]

    assert observed_prediction(model) == "v"
    model.unet.register_forward_hook(as_eps)
    assert observed_prediction(model) == "eps"
    assert observed_prediction(sdgraph.load(checkpoint("sd2-v"), reference.config("sd2-eps"))._model) is None


@pytest.mark.slow
def test_training_resumes_to_the_same_weights_and_lightning_files_load_without_it(tmp_path, monkeypatch):
    pytest.importorskip("pytorch_lightning")
    from sdgraph.formats.config import read_config
    from training import export, fit, phases

    spec, whole_step = read_config(bundled("configs", "demo.yaml")), phases.Denoiser.training_step
    monkeypatch.setattr(fit, "SAVE_EVERY", 2)
    monkeypatch.setattr(phases.Denoiser, "batch", 4)

    def train(name):
        export.export(*fit.train(spec, tmp_path / name, 0, 2, 4, 8), tmp_path / f"{name}.safetensors")
        torch.set_flush_denormal(False)
        return (tmp_path / f"{name}.safetensors").read_bytes()

    straight = train("straight")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(phases.Denoiser, "training_step", lambda s, b: whole_step(s, b) + 0 / (3 - s.global_step))
        train("resumed")
    assert train("resumed") == straight
    assert sdgraph.load(tmp_path / "resumed.safetensors", bundled("configs", "demo.yaml"))._model.spec == spec
    program = (
        "import sys, pathlib; sys.modules['pytorch_lightning'] = None;"
        "from sdgraph.models.checkpoint import read_weights as read;"
        "assert 'unet.conv_in.weight' in read(pathlib.Path(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", program, tmp_path / "resumed" / "denoiser.ckpt"], check=True, cwd=ROOT)
