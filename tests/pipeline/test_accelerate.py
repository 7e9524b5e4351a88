"""`accelerate` on stock pipelines, each against an untouched twin."""

import copy

import diffusers
import pytest
import torch
from PIL import Image
from safetensors.torch import load_file

import sdgraph
from tests import oracle, reference

INIT = Image.open(reference.FOLDER / "sd1" / "init.png").convert("RGB")


def check(fast, plain, runner, stages, **options):
    reference.assert_same_pictures(oracle.draw(fast, **options), oracle.draw(plain, **options))
    report = runner.report()
    reference.assert_ran_on(report, "fx")
    assert {stage["stage"] for stage in report["stages"]} == set(stages)
    assert any(stage["replays"] for stage in report["stages"])


def twins(checkpoint, name="sd2-v"):
    return oracle.pipeline(name, checkpoint(name)), oracle.pipeline(name, checkpoint(name))


BASIC = ("text_encoder", "unet_step", "vae_decode")


def test_same_pictures_with_any_scheduler_and_undo(checkpoint):
    fast, plain = twins(checkpoint)
    runner = sdgraph.accelerate(fast, strict=True)
    check(fast, plain, runner, BASIC)
    for pipe in (fast, plain):
        pipe.scheduler = diffusers.UniPCMultistepScheduler.from_config(pipe.scheduler.config)
    check(fast, plain, runner, BASIC, prompt="another", steps=3)
    assert [stage["captures"] for stage in runner.report()["stages"]] == [1, 1, 1]
    sdgraph.decelerate(fast)
    before = runner.report()["stages"]
    reference.assert_same_pictures(oracle.draw(fast), oracle.draw(plain), 0, 0)
    assert runner.report()["stages"] == before and "forward" not in vars(fast.unet)


@pytest.mark.slow
def test_it_notices_loras_and_casts(checkpoint, tmp_path):
    fast, plain = twins(checkpoint)
    lora, runner = oracle.write_lora(plain, tmp_path / "l.safetensors"), sdgraph.accelerate(fast, strict=True)

    def fuse_and_unload(pipe):
        pipe.load_lora_weights(load_file(lora))
        pipe.fuse_lora()
        pipe.unload_lora_weights()

    changes = [
        fuse_and_unload,  # the same modules afterwards, and no version counter moves
        lambda pipe: pipe.load_lora_weights(load_file(lora), adapter_name="a"),
        lambda pipe: pipe.set_adapters(["a"], [0.3]),
        lambda pipe: pipe.fuse_lora(lora_scale=2.0),
        lambda pipe: pipe.to(torch.bfloat16).to(torch.float32),
    ]
    check(fast, plain, runner, BASIC)
    for change in changes:
        before = oracle.draw(plain)
        change(fast), change(plain)
        assert reference.levels_apart(before[0], oracle.draw(plain)[0]).mean() > 0.2
        check(fast, plain, runner, BASIC)


@pytest.mark.slow
def test_sdxl(checkpoint):
    fast, plain = twins(checkpoint, "sdxl")
    check(fast, plain, sdgraph.accelerate(fast, strict=True), (*BASIC, "text_encoder_2"))


@pytest.mark.slow
def test_controlnet_inpainting_and_img2img(checkpoint):
    bases = twins(checkpoint)
    control = diffusers.ControlNetModel.from_unet(bases[0].unet).eval()
    for parameter in control.parameters():  # its output layers start at zero
        parameter.data += 0.02 * torch.randn(parameter.shape, generator=torch.Generator().manual_seed(0))
    kind = diffusers.StableDiffusionControlNetInpaintPipeline
    fast, plain = (kind.from_pipe(base, controlnet=copy.deepcopy(control)) for base in bases)
    options = {"image": INIT, "mask_image": INIT.convert("L"), "control_image": INIT}
    check(fast, plain, sdgraph.accelerate(fast, strict=True), (*BASIC, "vae_encode", "controlnet"), **options)
    fast, plain = map(diffusers.StableDiffusionImg2ImgPipeline.from_pipe, bases)
    check(fast, plain, sdgraph.accelerate(fast, strict=True), (*BASIC, "vae_encode"), image=INIT)


@pytest.mark.slow
def test_a_transformer_pipeline():
    def small_sd3():
        torch.manual_seed(0)
        transformer = diffusers.SD3Transformer2DModel(
            sample_size=32, in_channels=4, out_channels=4, num_layers=2, attention_head_dim=8, num_attention_heads=4,
            caption_projection_dim=32, joint_attention_dim=32, pooled_projection_dim=16,
        )  # fmt: skip
        vae = diffusers.AutoencoderKL(
            down_block_types=["DownEncoderBlock2D"] * 2, up_block_types=["UpDecoderBlock2D"] * 2,
            block_out_channels=[32, 32], shift_factor=0.06,
        )  # fmt: skip
        scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
        return diffusers.StableDiffusion3Pipeline(transformer.eval(), scheduler, vae.eval(), *[None] * 6)

    fast, plain = small_sd3(), small_sd3()
    embeds = {f"{side}prompt_embeds": torch.randn(1, 7, 32) for side in ("", "negative_")}
    embeds |= {f"{side}pooled_prompt_embeds": torch.randn(1, 16) for side in ("", "negative_")}
    check(fast, plain, sdgraph.accelerate(fast, strict=True), ("transformer", "vae_decode"), prompt=None, **embeds)


def test_other_things_are_refused():
    with pytest.raises(sdgraph.InputError, match="diffusers pipeline"):
        sdgraph.accelerate(torch.nn.Linear(2, 2))
