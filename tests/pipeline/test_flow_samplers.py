"""The samplers of flow models, against the updates as their papers write them."""

import math
from types import SimpleNamespace

import diffusers
import numpy as np
import pytest
import torch

from sdgraph.api.request import Settings
from sdgraph.pipeline.schedulers import Schedulers
from sdgraph.sampling.flow import FLOW_SOLVERS

START = torch.randn(2, 3, 8, generator=torch.Generator().manual_seed(0))


def velocity(x, sigma):
    return torch.sin(2 * x + sigma) + x / 2


def ours(scheduler, sampler, steps=7, first=0, **settings):
    pipeline = SimpleNamespace(scheduler=scheduler)
    Schedulers(pipeline).install(pipeline, Settings(steps, sampler, **settings), [4, 9])
    scheduler, x, is_h3 = pipeline.scheduler, START, "H3" in type(scheduler).__name__
    scheduler.set_timesteps(steps + is_h3)
    scheduler.set_begin_index(first)
    for timestep, sigma in zip(scheduler.timesteps[first:], scheduler.sigmas[first:], strict=False):
        (x,) = scheduler.step(velocity(x, sigma) * (-1 if is_h3 else 1), timestep, x, return_dict=False)
    return x, scheduler.sigmas[first:].tolist()


def written_out(sampler, sigmas):
    x, cleans, slope, generators = START.double(), [], None, [torch.Generator().manual_seed(seed) for seed in (5, 10)]
    ratios = [min(sigma, 0.9999) / (1 - min(sigma, 0.9999)) for sigma in sigmas]

    def noise():
        return torch.cat([torch.randn(1, 3, 8, generator=generator) for generator in generators])

    def scale(ratio):
        return ratio * (np.exp(ratio**0.3) + 10)

    for i, (sigma, target) in enumerate(zip(sigmas, sigmas[1:], strict=False)):
        cleans.append(clean := x - sigma * velocity(x, sigma))
        if target == 0:
            return clean.float()
        length = math.log(sigma / target)
        if sampler == "lcm":
            x = (1 - target) * clean + target * noise()
        elif sampler == "euler_a":
            down = target * target / sigma
            x = (1 - target) / (1 - down) * (down / sigma * x + (1 - down / sigma) * clean)
            x = x + math.sqrt(target**2 - (down * (1 - target) / (1 - down)) ** 2) * noise()
        elif sampler == "er_sde":
            (now, then), signal = ratios[i : i + 2], 1 - target
            kept, points = scale(then) / scale(now), then + np.arange(200) * (now - then) / 200
            x = signal * (1 + now) * kept * x + signal * (1 - kept) * clean
            if i > 0:
                earlier, slope = slope, (clean - cleans[-2]) / (now - ratios[i - 1])
                x = x + signal * (then - now + np.mean(1 / scale(points)) * (now - then) * scale(then)) * slope
            if i > 1:
                bend = (slope - earlier) / ((now - ratios[i - 2]) / 2)
                area = np.mean((points - now) / scale(points)) * (now - then)
                x = x + signal * ((then - now) ** 2 / 2 + area * scale(then)) * bend
            x = x + signal * math.sqrt(then**2 - (now * kept) ** 2) * noise()
        elif i == 0:
            x = x + (target - sigma) * velocity(x, sigma)
        elif sampler == "dpmpp_2m":
            lead = length / math.log(sigmas[i - 1] / sigma) / 2
            x = target / sigma * x - math.expm1(-length) * ((1 + lead) * clean - lead * cleans[-2])
        else:
            first = math.expm1(-length) / -length
            older = (first - 1) / -length / (math.log(sigma / sigmas[i - 1]) / length)
            x = math.exp(-length) * x + length * ((first - older) * clean + older * cleans[-2])


@pytest.mark.parametrize("sampler", FLOW_SOLVERS)
@pytest.mark.parametrize(
    "kind, first", [("FlowMatchEulerDiscrete", 0), ("FlowMatchEulerDiscrete", 2), ("MiniMaxH3", 0)]
)
def test_a_sampler(sampler, kind, first):
    x, sigmas = ours(getattr(diffusers, f"{kind}Scheduler")(shift=3.0), sampler, first=first)
    torch.testing.assert_close(x, written_out(sampler, sigmas), atol=1e-4, rtol=0)


def test_a_shift_replaces_the_models_own_and_applies_to_given_sigmas():
    own = diffusers.FlowMatchEulerDiscreteScheduler(use_dynamic_shifting=True, shift_terminal=0.1)
    assert ours(own, "euler", 2, shift=3.0, schedule="trailing")[1] == [1, 0.75, 0]
    assert ours(own, "euler", 2, shift=1.0, schedule=(0.5, 0.25))[1] == [0.5, 0.25, 0]
