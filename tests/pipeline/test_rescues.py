"""Running out of memory, and overflow. The faults are injected at the networks' first convolution."""

import pytest
import torch
from torch.nn import functional

import sdgraph
from sdgraph.api.options import ModelOptions
from sdgraph.host.memory_plan import MemoryPlan, StageRole
from sdgraph.pipeline.pipeline import Pipeline
from tests import reference

OPTIONS = {"steps": 3, "n_samples": 3}
ERRORS = [
    RuntimeError(
        "[enforce fail at alloc_cpu.cpp:127] DefaultCPUAllocator: can't allocate memory: you tried to allocate"
    ),
    torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
    MemoryError(),
]


def load(**options):
    return sdgraph.load(**{"device": "cpu", "use_graph": False} | options)


def fail_when(layer, too_big, error=ERRORS[0]):
    def check(module, inputs):
        if too_big(inputs[0]):
            raise error

    layer.register_forward_pre_hook(check)


def remedies(pipe):
    return [entry["to"].split()[0] for entry in pipe.runner.report()["fallbacks"]]


@pytest.mark.parametrize("error", ERRORS)
def test_a_batch_that_does_not_fit_is_split_and_gives_the_same_pictures(error):
    pipe, options = load(), OPTIONS | {"seed_mode": "stream", "sampler": "euler_a"}
    wanted = pipe(**options)
    fail_when(pipe._model.unet.conv_in, lambda x: len(x) > 2, error)
    reference.assert_same_pictures(pipe(**options), wanted)
    assert remedies(pipe) == ["dropping", "splitting", "splitting"]


@pytest.mark.parametrize("packs", [True, False])
def test_a_restarted_worker_follows_its_plan_from_the_start(packs):
    pipe = Pipeline(ModelOptions(), sdgraph.GraphRunner("cpu", strict=True), MemoryPlan(packs_weights=packs))
    pipe(steps=1)
    weights = sum(weight.nbytes for weight in pipe._model.unet.parameters())
    assert (pipe.runner.report()["packed_bytes"] > weights / 2) == packs


def test_sliced_attention_gives_the_same_picture(monkeypatch):
    pipe, options = load(), {"steps": 2, "height": 384, "width": 384}
    wanted, whole = pipe(**options), torch._C._nn.scaled_dot_product_attention

    def limited(query, *args, **kwargs):
        if torch.overrides.has_torch_function((query,)):
            return torch.overrides.handle_torch_function(limited, (query,), query, *args, **kwargs)
        if query.shape[-2] > 512:
            raise ERRORS[1]
        return whole(query, *args, **kwargs)

    monkeypatch.setattr(functional, "scaled_dot_product_attention", limited)
    reference.assert_same_pictures(pipe(**options), wanted)
    assert remedies(pipe) == ["dropping", "slicing"]


def test_tiling_comes_last_and_says_that_it_changes_the_picture(caplog):
    pipe = load()
    fail_when(pipe._model.vae.decoder.conv_in, lambda x: x.shape[-1] > 32)
    assert pipe(steps=1, height=320, width=384)[0].size == (384, 320)
    assert remedies(pipe) == ["dropping", "slicing", "tiling"] and "changes the picture" in caplog.text


def test_on_an_accelerator_idle_stages_leave_before_the_picture_changes():
    plan, order = MemoryPlan(), []
    while remedy := plan.next(StageRole.VAE, 4, on_host=False):
        plan, order = remedy[0], [*order, remedy[1].split()[0]]
    assert order == ["dropping", "slicing", "moving", "tiling"]


def test_when_nothing_helps_the_error_comes_through_and_strict_tries_nothing():
    for strict, error, tried in ((False, MemoryError, 4), (True, sdgraph.CaptureError, 0)):
        pipe = load(strict=strict)
        fail_when(pipe._model.unet.conv_in, lambda x: True, MemoryError())
        with pytest.raises(error):
            pipe(**OPTIONS)
        assert len(remedies(pipe)) == tried


def overflow_in_half(layer):
    """Scale up and down again: nothing in float32, infinity in float16."""
    layer.register_forward_hook(lambda module, inputs, output: output * 2.0**15 * 2.0**15 / 2.0**15 / 2.0**15)


@pytest.mark.parametrize("stage", ["text_encoder", "unet_step", "vae_decode"])
def test_a_stage_that_overflows_is_retried_in_float32(stage):
    pipe, options = load(precision="fp16"), {"steps": 2, "height": 64, "width": 64}
    model = pipe._model
    layers = {"text_encoder": model.text_encoders[0].token_embedding, "unet_step": model.unet.conv_in}
    overflow_in_half(layers.get(stage, model.vae.decoder.conv_in))
    widened = load(precision="fp16")
    widened._stages.widen(stage)
    reference.assert_same_pictures(pipe(**options), widened(**options), 0, 0)
    assert widened.runner.report()["fallbacks"] == []
    moves = [(e["stage"], e["from"], e["to"], e["kind"]) for e in pipe.runner.report()["fallbacks"]]
    assert moves == [(stage, "float16", "float32", "fp16_nan")]


def test_nan_in_float32_is_an_error_and_never_a_picture():
    pipe = load()
    pipe._model.vae.decoder.conv_out.bias[0] = torch.nan
    with pytest.raises(sdgraph.SdgraphError, match="vae_decode gave NaN"):
        pipe(steps=1)
