"""`accelerate` on many stock pipelines: each gives stock's pictures, as the table in docs/library.md says."""

from pathlib import Path

import diffusers
import pytest
import torch

import sdgraph
from tests import reference
from tests.census import setups, survey

pytestmark = pytest.mark.usefixtures("empty_cache")

ROWS = (Path(__file__).parents[2] / "docs/library.md").read_text(encoding="utf-8").splitlines()
# H3's audio VAE assigns its normalised weights on every call, and HiDream's blocks count their experts' tokens.
FALLBACKS = {"MiniMax H3, modular": ["audio_vae_decode"], "HiDream": ["transformer"]}
# Each layer has a hook of its own, so attention lies between the captured layers.
BY_LAYER = [name for name in setups.SETUPS if "sequential" in name or "leaf" in name]
OTHER_STAGES = {
    "LTX-2": {"connectors", "audio_vae_decode", "vocoder"},
    "Wan image to video": {"image_encoder"},
    "MiniMax H3, modular": {"text_encoder", "vae_decode"},
    "FLUX 3, modular": {"text_encoder", "vae_decode"},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", survey.NAMES)
def test_it_equals_stock_is_replayed_and_the_table_is_current(name):
    _, before, after = survey.run(name)
    failed, replayed = [fallback["stage"] for fallback in after["fallbacks"]], set(survey.replayed(before, after))
    assert failed == FALLBACKS.get(name, [])
    assert replayed >= set(survey.stages(after)) - set(failed) and replayed >= OTHER_STAGES.get(name, set())
    (denoiser,) = set(survey.DENOISERS) & set(survey.stages(after))
    assert survey.total(after, "replays", denoiser) > survey.total(before, "replays", denoiser)
    assert survey.total(after, "eager_calls", denoiser) == survey.total(before, "eager_calls", denoiser)
    assert survey.share(after) >= (0.7 if name in BY_LAYER else 0.9)
    assert survey.row(name, after) in ROWS, "run: python -m tests.census"


@pytest.mark.slow
@pytest.mark.parametrize("dtype, most_levels", [(torch.float32, 0.01), (torch.bfloat16, 2)])
def test_a_trained_model(dtype, most_levels):
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32", torch_dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    samples = []
    pipe.unet.register_forward_pre_hook(lambda module, inputs: samples.append(inputs[0].float()))

    def last_sample():
        try:
            pipe(batch_size=1, num_inference_steps=4, generator=torch.Generator().manual_seed(0))
        except TypeError as error:  # the pipeline can't turn bfloat16 into pictures
            assert "BFloat16" in str(error)
        return samples[-1]

    expected, runner = last_sample(), sdgraph.accelerate(pipe, strict=True)
    assert (last_sample() - expected).abs().mean() * 127.5 < most_levels
    reference.assert_ran_on(runner.report(), "fx")
    assert len(samples) == 8 and runner.report()["stages"][0]["replays"] == 3
