"""A new strength gives unwrapped's picture and captures nothing. What does need a capture is named."""

import copy
import gc
import pickle
import weakref

import pytest
import torch

import sdgraph
from tests.census import survey, unets


def twins(name, **options):
    unwrapped, fast = survey.build(name), survey.build(name)
    return unwrapped, fast, sdgraph.accelerate(fast[0], strict=True, **options)


def assert_same(fast, unwrapped, **changes):
    expected = survey.draw(*unwrapped, **changes)
    torch.testing.assert_close(survey.draw(*fast, **changes), expected, rtol=0, atol=1e-3)
    return expected


def captures(runner):
    return sum(stage["captures"] for stage in runner.report()["stages"])


SLIDERS = {
    "set_adapters": ("SD + LoRA", lambda pipe, value: pipe.set_adapters(["style"], [value])),
    "cross_attention_kwargs": ("SD + LoRA", lambda pipe, value: {"cross_attention_kwargs": {"scale": value}}),
    "controlnet": ("SD + ControlNet", lambda pipe, value: {"controlnet_conditioning_scale": float(value)}),
    "flux controlnet": ("FLUX + ControlNet", lambda pipe, value: {"controlnet_conditioning_scale": value}),
    "ip adapter": ("SD + IP-Adapter", lambda pipe, value: pipe.set_ip_adapter_scale(value)),
}


@pytest.mark.parametrize("slider", SLIDERS)
def test_a_slider(slider):
    name, move = SLIDERS[slider]
    unwrapped, fast, runner = twins(
        name, components=["transformer" if "FLUX" in name else "unet", *["controlnet"] * ("Control" in name)]
    )
    pictures, counts = [], []
    for value in (1.0, 0.6, 0, 0.35, 1, -0.5, 0.0):
        move(unwrapped[0], value)
        pictures.append(assert_same(fast, unwrapped, **move(fast[0], value) or {})[0])
        counts.append(captures(runner))
    assert (pictures[1] - pictures[3]).abs().max() > 5e-3
    assert counts[1] == counts[0] and counts[-1] <= counts[0] + 1  # at 0 an adapter may be skipped


def test_a_hot_swapped_lora():
    unwrapped, fast, runner = twins("Stable Diffusion", components=["unet"])
    first, second = (unets.lora_weights(unwrapped[0].unet) for _ in range(2))
    changes = [
        lambda pipe: (pipe.enable_lora_hotswap(target_rank=4), pipe.load_lora_weights(dict(first), adapter_name="a")),
        lambda pipe: pipe.load_lora_weights(dict(second), adapter_name="a", hotswap=True),
        lambda pipe: pipe.set_adapters(["a"], [0.5]),
    ]
    for change in changes:
        change(unwrapped[0]), change(fast[0])
        assert_same(fast, unwrapped)
    assert captures(runner) == 1


@torch.no_grad()
def test_any_float_attribute_is_an_input_after_one_more_capture(caplog):
    class Scaled(torch.nn.Module):
        def forward(self, x, mode="plain"):
            return x * self.gain + len(mode)

    runner, module, x = sdgraph.GraphRunner("cpu", strict=True), Scaled(), torch.ones(2)
    fast = runner.wrap(module)
    for module.gain in (1.0, 2.0, 3.0, 4.0):
        torch.testing.assert_close(fast(x, mode="plain"), module(x))
    fast(x, mode="other")
    stages = runner.report()["stages"]
    assert [(s["captures"], s["recaptured_because"]) for s in stages] == [(2, "gain changed"), (1, "mode changed")]
    assert "because gain changed" in caplog.text and "because mode changed" in caplog.text


def test_a_replaced_component_is_picked_up_and_the_old_one_freed():
    unwrapped, fast, runner = twins("Stable Diffusion", components="unet")
    assert_same(fast, unwrapped)
    old, other = weakref.ref(fast[0].unet), unets.unet().eval()
    unwrapped[0].unet, fast[0].unet = other, copy.deepcopy(other)
    gc.collect()
    assert old() is None
    assert_same(fast, unwrapped)
    assert [(stage["stage"], stage["replays"]) for stage in runner.report()["stages"]] == [("unet_step", 2)] * 2


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda pipe: pickle.loads(pickle.dumps(pipe))])
def test_a_copy_is_an_unwrapped_pipeline_of_its_own(duplicate):
    unwrapped, fast, runner = twins("DDIM, unconditional")
    assert_same(fast, unwrapped)
    other, before = duplicate(fast[0]), runner.report()
    fast[0].unet.conv_out.bias.data += 1
    assert torch.equal(survey.draw(other, {})[0], survey.draw(*unwrapped)[0]) and runner.report() == before


def test_a_patch_on_top_survives_decelerate():
    unwrapped, fast, runner = twins("DDIM, unconditional")
    for pipe in (unwrapped[0], fast[0]):
        pipe.unet.forward = lambda x, t, inner=pipe.unet.forward: inner(x * 0.9, t)
    assert_same(fast, unwrapped)
    sdgraph.decelerate(fast[0])
    assert torch.equal(survey.draw(*fast)[0], survey.draw(*unwrapped)[0])
    assert runner.report()["stages"][0]["replays"] == 2


@pytest.mark.parametrize(
    "options, message",
    [
        ({"components": ["unte"]}, "no network named 'unte'; choose from .*unet"),
        ({"components": ["scheduler"]}, "no network named"),
        ({"components": 3}, "no network named"),
        ({"capture": "later"}, "choose from blocking, background, never"),
        ({"max_graphs": "many"}, "max_graphs"),
    ],
)
def test_bad_options_are_refused(options, message):
    with pytest.raises(sdgraph.InputError, match=message):
        twins("DDIM, unconditional", **options)
