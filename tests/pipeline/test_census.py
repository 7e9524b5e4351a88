"""`accelerate` on many stock pipelines: each gives stock's pictures, as the table in docs/library.md says."""

from pathlib import Path

import diffusers
import pytest
import torch

import sdgraph
from tests import reference
from tests.census import survey, transformers

pytestmark = pytest.mark.usefixtures("empty_cache")

ROWS = (Path(__file__).parents[2] / "docs/library.md").read_text(encoding="utf-8").splitlines()


@pytest.mark.slow
@pytest.mark.parametrize("name", survey.PIPELINES)
def test_it_equals_stock_and_the_table_is_current(name):
    assert survey.row(name, survey.run(name)) in ROWS, "run: python -m tests.census"


def test_the_table_shows_twenty_captured_denoisers():
    captured = {cells[0]: cells[1].split(", ") for row in ROWS if len(cells := row[2:].split(" | ")) > 2}
    stateless = set(survey.PIPELINES) - set(transformers.WITH_CACHES)
    assert sum(bool({"unet_step", "transformer"} & set(captured[name])) for name in stateless) >= 20


@pytest.mark.slow
@pytest.mark.parametrize("dtype, most_levels", [(torch.float32, 0.01), (torch.bfloat16, 2)])
def test_a_trained_model(dtype, most_levels):
    pipe = diffusers.DDIMPipeline.from_pretrained("google/ddpm-cifar10-32", torch_dtype=dtype)
    pipe.set_progress_bar_config(disable=True)
    samples = []
    pipe.unet.register_forward_pre_hook(lambda module, inputs: samples.append(inputs[0].float()))

    def last_sample():
        try:
            pipe(batch_size=2, num_inference_steps=8, generator=torch.Generator().manual_seed(0))
        except TypeError as error:  # the pipeline can't turn bfloat16 into pictures
            assert "BFloat16" in str(error)
        return samples[-1]

    expected, runner = last_sample(), sdgraph.accelerate(pipe, strict=True)
    assert (last_sample() - expected).abs().mean() * 127.5 < most_levels
    reference.assert_ran_on(runner.report(), "fx")
    assert len(samples) == 16 and runner.report()["stages"][0]["replays"] == 7
