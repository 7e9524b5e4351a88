"""Samplers and seeds beyond the reference cases."""

import diffusers
import numpy as np
import pytest
import torch

import sdgraph
from sdgraph.api.request import Item, Request, Settings
from sdgraph.models.model import alphas_cumprod
from sdgraph.pipeline.noise import NoiseSource
from sdgraph.sampling.forecast import with_forecasts
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import SCHEDULES, Schedule
from tests import oracle, reference


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return sdgraph.load(checkpoint("sd1"), reference.config("sd1"), device="cpu", use_graph=False)


@pytest.fixture(scope="module")
def stock(checkpoint):
    return oracle.pipeline("sd1", checkpoint("sd1"))


def test_ddim_eta_and_negative_prompt_match_diffusers(pipe, stock):
    ours = oracle.draw_ours(pipe, eta=0.7, negative_prompt="blurry")
    reference.assert_same_pictures(ours, oracle.draw(stock, eta=0.7, negative_prompt="blurry"))


def test_euler_ancestral_matches_diffusers(pipe, stock, monkeypatch):
    monkeypatch.setattr(stock, "scheduler", diffusers.EulerAncestralDiscreteScheduler(**oracle.SCHEDULE))
    reference.assert_same_pictures(oracle.draw_ours(pipe, sampler="euler_a"), oracle.draw(stock))


def test_clip_skip_matches_diffusers(checkpoint, stock, monkeypatch):
    monkeypatch.setitem(vars(stock.text_encoder), "text_model", stock.text_encoder)  # transformers 5 dropped that level
    pipe = sdgraph.load(checkpoint("sd1"), reference.config("sd1"), device="cpu", use_graph=False, clip_skip=2)
    # Unguided, since diffusers skips no layer for the negative prompt; A1111 and sdgraph do.
    reference.assert_same_pictures(oracle.draw_ours(pipe, scale=1), oracle.draw(stock, clip_skip=1, guidance_scale=1))


@pytest.mark.parametrize("steps", [1, 2, 3, 9, 27, 36, 111, 333, 501, 1000])
@pytest.mark.parametrize("whole", [False, True])
def test_every_step_count_works_with_every_sampler(pipe, steps, whole):
    schedule = Schedule(alphas_cumprod(pipe._model.spec), whole)
    for sampler in set(SAMPLERS) - ({"lms"} if steps > 200 else set()):
        for name in (None, *(SCHEDULES if steps < 200 or sampler == "euler" else ["karras"])):
            grid = SAMPLERS[sampler].grid(schedule, steps, name)
            assert (np.diff(grid.sigmas) < 0).all() and len(grid.timesteps) >= min(steps, 999)
            rows = with_forecasts(list(SAMPLERS[sampler].solver(grid, SAMPLERS[sampler].fixed_eta or 0.0)))
            assert np.isfinite([row.coefficients("v") for row in rows]).all()
            assert rows[-1].forecast is None


@pytest.mark.parametrize("sampler", ["ddim", "euler_a"])
def test_a_picture_depends_on_its_seed_alone(pipe, sampler):
    batch = oracle.draw_ours(pipe, ["a fox", "a boat"], seed=5, sampler=sampler, steps=3)
    reference.assert_same_pictures(batch[1:], oracle.draw_ours(pipe, "a boat", seed=6, sampler=sampler, steps=3))
    assert [
        picture.info["parameters"].count(f"Seed: {seed},") for picture, seed in zip(batch, (5, 6), strict=True)
    ] == [1, 1]


def test_any_batch_of_a_stream_can_be_drawn_in_any_order():
    generator, source = torch.Generator().manual_seed(3), NoiseSource()
    draws = [torch.randn((2, 4, 3, 3), generator=generator) for _ in range(20)]
    for batch in (2, 3, 0, 3):
        request = Request((Item("", 0),) * 2, Settings(), 2, stream=(3, batch))
        assert torch.equal(source.start(request, [1], (4, 3, 3), 5)(), draws[5 * batch][1:])


def test_the_solver_on_the_host_gives_the_same_picture(checkpoint, pipe):
    split = sdgraph.load(checkpoint("sd1"), reference.config("sd1"), device="cpu", use_graph=False, solver_device="cpu")
    options = {"sampler": "lms", "steps": 8, "fast": True}
    reference.assert_same_pictures(oracle.draw_ours(split, **options), oracle.draw_ours(pipe, **options))


@pytest.mark.parametrize(
    "options, message",
    [
        ({"height": 100}, "multiple of 8, not 100; try 104"),
        ({"width": 8192}, "from 1 to 4,096"),
        ({"steps": 0}, "step count"),
        ({"steps": 2.5}, "whole number"),
        ({"scale": float("nan")}, "scale"),
        ({"n_samples": 65}, "from 1 to 64"),
        ({"seed": -1}, "seed"),
        ({"prompt": "x" * 10_001}, "limit of 10,000"),
        ({"prompt": 3}, "must be text"),
        ({"sampler": "newton"}, "choose from ddim"),
        ({"karras": True}, "--karras needs"),
        ({"strength": 0.5}, "needs an input picture"),
    ],
)
def test_bad_requests(pipe, options, message):
    with pytest.raises(sdgraph.InputError, match=message):
        pipe(**options)
