"""The samplers, schedules and noise that A1111 takes from k-diffusion, against that library."""

import itertools

import numpy as np
import pytest
import scipy.stats
import torch

import sdgraph
from sdgraph.api.request import Item, Request, Settings
from sdgraph.sampling.forecast import with_forecasts
from sdgraph.sampling.samplers import SAMPLERS
from sdgraph.sampling.schedule import Schedule
from tests import add_ons, oracle
from tests.oracle import draw_ours
from tests.reference import assert_same_pictures, levels_apart

# The Brownian tree warns if it is asked for sigmas that aren't rounded, as k-diffusion's aren't.
QUIET_TREE = pytest.mark.filterwarnings("ignore:Should have t")
SHAPE = (1, 4, 8, 8)


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return oracle.load_ours(checkpoint)


class Theirs:
    """k-diffusion around diffusers' networks, at guidance scale 5."""

    def __init__(self, stock):
        self.stock, (self.sampling, external) = stock, oracle.k_diffusion()
        context = torch.cat(stock.encode_prompt(oracle.PROMPT, "cpu", 1, True)[::-1])

        def guided(x, timestep):
            negative, positive = stock.unet(torch.cat([x, x]), timestep, context).sample.chunk(2)
            return negative + 5 * (positive - negative)

        self.model = external.DiscreteEpsDDPMDenoiser(guided, stock.scheduler.alphas_cumprod, quantize=False)

    def karras(self, steps):
        return self.sampling.get_sigmas_karras(steps, self.model.sigma_min, self.model.sigma_max)

    def sample(self, name, x, sigmas, **options):
        return getattr(self.sampling, f"sample_{name}")(self.model, x, sigmas, disable=True, **options)

    def tree(self, sigmas, seed):
        return self.sampling.BrownianTreeNoiseSampler(torch.zeros(SHAPE), sigmas[-2], sigmas[0], seed=[seed])

    def pictures(self, latents):
        decoded = self.stock.vae.decode(latents / 0.18215).sample
        return list((decoded.permute(0, 2, 3, 1) * 127.5 + 127.5).clamp(0, 255).byte())


@pytest.fixture(scope="module")
def theirs(checkpoint):
    with torch.no_grad():
        yield Theirs(oracle.pipeline("sd1", checkpoint("sd1")))


def noise_of(seed):
    generator = torch.Generator().manual_seed(seed)
    return lambda *_: torch.randn(SHAPE, generator=generator)


@QUIET_TREE
@pytest.mark.parametrize(
    "ours, name, noise, discards",
    [
        ({"sampler": "heun"}, "heun", None, False),
        ({"sampler": "dpm2"}, "dpm_2", None, True),
        ({"sampler": "dpm2_a"}, "dpm_2_ancestral", "drawn", True),
        ({"sampler": "dpmpp_2s_a"}, "dpmpp_2s_ancestral", "drawn", False),
        ({"sampler": "dpmpp_sde"}, "dpmpp_sde", "tree", False),
        ({"sampler": "dpmpp_2m_sde"}, "dpmpp_2m_sde", "tree", False),
        ({"sampler": "dpmpp_2m_sde_heun"}, "dpmpp_2m_sde", "tree", False),
        ({"sampler": "dpmpp_3m_sde"}, "dpmpp_3m_sde", "tree", True),
        ({"sampler": "dpmpp_2m_sde", "sde_noise": "independent"}, "dpmpp_2m_sde", "drawn", False),
        (
            {"sampler": "dpmpp_3m_sde", "sde_noise": "independent", "penultimate_sigma": "keep"},
            "dpmpp_3m_sde",
            "drawn",
            False,
        ),
        ({"sampler": "euler", "penultimate_sigma": "discard"}, "euler", None, True),
    ],
)
def test_a_seed_gives_k_diffusions_picture(pipe, theirs, ours, name, noise, discards):
    sigmas, draw = theirs.karras(6)[[0, 1, 2, 3, 4, 6]] if discards else theirs.karras(5), noise_of(42)
    options = {"noise_sampler": theirs.tree(sigmas, 42) if noise == "tree" else draw} if noise else {}
    options |= {"solver_type": "heun"} if ours["sampler"].endswith("_heun") else {}
    wanted = theirs.pictures(theirs.sample(name, draw() * sigmas[0], sigmas, **options))
    assert_same_pictures(draw_ours(pipe, schedule="karras", steps=5, **ours), wanted)


@QUIET_TREE
def test_in_img2img_the_brownian_tree_spans_the_full_schedule(pipe, theirs):
    photo, sigmas, draw = add_ons.picture(0), theirs.karras(6), noise_of(42)
    posterior = theirs.stock.vae.encode(torch.tensor(np.array(photo)).permute(2, 0, 1)[None] / 127.5 - 1).latent_dist
    x = (posterior.mean + posterior.std * draw()) * 0.18215 + draw() * sigmas[3]
    wanted = theirs.pictures(theirs.sample("dpmpp_sde", x, sigmas[3:], noise_sampler=theirs.tree(sigmas, 42)))
    assert_same_pictures(
        draw_ours(pipe, sampler="dpmpp_sde", karras=True, steps=6, init_image=photo, strength=0.5), wanted
    )


@pytest.mark.filterwarnings("error:Should have t")
def test_brownian_noise_depends_on_neither_the_batch_nor_the_worker(pipe):
    options = {"sampler": "dpmpp_2m_sde", "steps": 2}
    assert_same_pictures(draw_ours(pipe, n_samples=2, **options)[1:], draw_ours(pipe, seed=43, **options))
    settings = Settings(height=64, width=64, **options)
    # In a seed stream, a picture's own seed is not in its text, and so mustn't matter.
    made = [pipe._render(Request((Item("a fox", seed),), settings, stream=(7, 1)), None) for seed in (0, 1)]
    assert_same_pictures(*made, 0, 0)


def test_restart_is_heun_with_noise_added_once(pipe, theirs):
    """Of 20 steps, 9 repeat the part between the levels nearest to 2 and to 0.1, which are numbers 4 and 9 of 11."""
    sigmas, draw = theirs.karras(11), noise_of(42)
    assert [int((sigmas - level).abs().argmin()) for level in (2, 0.1)] == [4, 9]
    x = theirs.sample("heun", draw() * sigmas[0], sigmas[:10])
    x = x + draw() * (sigmas[4] ** 2 - sigmas[9] ** 2).sqrt()
    again = theirs.sampling.get_sigmas_karras(10, sigmas[9], sigmas[4])[:-1]
    wanted = theirs.pictures(theirs.sample("heun", x, torch.cat([again, sigmas[10:]])))
    assert_same_pictures(draw_ours(pipe, sampler="restart", karras=True, steps=20), wanted)


@pytest.mark.parametrize("steps, restarts", [(19, 0), (35, 1), (36, 2), (50, 2)])
def test_restart_keeps_the_step_count_and_is_never_extrapolated_over(pipe, steps, restarts):
    restart = SAMPLERS["restart"]
    rows = with_forecasts(list(restart.solver(restart.grid(Schedule(pipe._model.schedule), steps, "karras"), 0)))
    assert (len(rows), sum(row.noise > 0 for row in rows)) == (2 * steps - 1, restarts)
    assert all(before.sigma_next == pytest.approx(after.sigma) for before, after in itertools.pairwise(rows))
    assert all(after.forecast is None for before, after in itertools.pairwise(rows) if before.noise)
    assert max(abs(row.forecast or 0) for row in rows) < 3


@pytest.mark.parametrize("is_sdxl", [False, True])
@pytest.mark.parametrize("steps", [1, 7, 30])
def test_schedules(pipe, theirs, steps, is_sdxl):
    schedule, model = Schedule(pipe._model.schedule, is_sdxl), theirs.model
    quantiles = scipy.stats.beta(0.6, 0.6).ppf
    wanted = {
        "normal": model.get_sigmas(steps)[:-1],
        "simple": model.sigmas[[999 - int(step * (1000 / steps)) for step in range(steps)]],
        "beta": model.sigmas[np.rint(999 * quantiles(1 - np.arange(steps) / steps)).astype(int)],
        "beta_linear": np.interp(quantiles(np.linspace(1, 0, steps)), [0, 1], [model.sigma_min, model.sigma_max]),
    }
    for name, sigmas in wanted.items():
        assert getattr(schedule, name)(steps).sigmas == pytest.approx([*sigmas.tolist(), 0], rel=1e-4), name


def test_variations_keep_the_seed_and_count_the_variation_seed(pipe, theirs):
    sigmas, start, wanted = theirs.karras(3), noise_of(42)(), []
    for end in (noise_of(7)(), noise_of(8)()):
        angle = (
            (start * end).sum(2, keepdim=True) / start.norm(dim=2, keepdim=True) / end.norm(dim=2, keepdim=True)
        ).acos()
        x = (start * (0.7 * angle).sin() + end * (0.3 * angle).sin()) / angle.sin()
        wanted += theirs.pictures(theirs.sample("euler", x * sigmas[0], sigmas))
    options = {"sampler": "euler", "karras": True, "steps": 3}
    ours = draw_ours(pipe, variation_seed=7, variation_strength=0.3, n_samples=2, **options)
    assert_same_pictures(ours, wanted)
    assert all(
        part in ours[1].info["parameters"] for part in ("Seed: 42,", "Variation seed: 8, Variation seed strength: 0.3")
    )
    assert_same_pictures(
        draw_ours(pipe, variation_seed=42, variation_strength=0.5, **options), draw_ours(pipe, **options)
    )
    assert_same_pictures(draw_ours(pipe, variation_strength=1, **options), draw_ours(pipe, seed=43, **options))


def test_the_second_pass_has_its_own_guidance_scale(pipe):
    batches, options = [], {"steps": 2, "hires_scale": 1.25}
    with pipe._model.unet.register_forward_pre_hook(lambda _, inputs: batches.append(len(inputs[0]))):
        (unguided,) = draw_ours(pipe, hires_guidance=1, sampler="euler", **options)
    assert batches == [2, 2, 1, 1]
    (same,), (plain,) = (draw_ours(pipe, sampler="euler", **options, **more) for more in ({"hires_guidance": 5}, {}))
    assert same.tobytes() == plain.tobytes() and levels_apart(unguided, plain).mean() > 1


@pytest.mark.parametrize(
    "options, message",
    [
        ({"variation_seed": 3}, "needs --variation_strength"),
        ({"variation_strength": 1.5}, "from 0 to 1"),
        ({"variation_strength": 0.5, "seed_mode": "stream"}, "can't have --seed_mode stream"),
        ({"sampler": "dpmpp_sde", "sde_noise": "independent"}, "needs --sde_noise brownian"),
        ({"schedule": [3, 1], "penultimate_sigma": "discard"}, "for a named schedule"),
    ],
)
def test_bad_settings(pipe, options, message):
    with pytest.raises(sdgraph.InputError, match=message):
        pipe(**options)
