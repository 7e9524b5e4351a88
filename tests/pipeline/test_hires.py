"""The hires fix and the refiner, against two of diffusers' pipelines in a row."""

import diffusers
import pytest
import torch
from PIL import Image

import sdgraph
from sdgraph.models.filling import Dtypes
from sdgraph.models.loader import assemble
from tests import add_ons, oracle, reference
from tests.oracle import draw, draw_ours
from tests.reference import assert_same_pictures


@pytest.mark.parametrize("upscaler", ["latent", "lanczos"])
def test_hires_fix(checkpoint, upscaler):
    stock = oracle.pipeline("sd1", checkpoint("sd1"))
    stock.scheduler = diffusers.EulerDiscreteScheduler(**oracle.SCHEDULE)
    if upscaler == "latent":
        enlarged = torch.nn.functional.interpolate(draw(stock, output_type="latent"), (12, 12), mode="bilinear")
    else:
        enlarged = Image.fromarray(draw(stock)[0]).resize((96, 96), Image.Resampling.LANCZOS)
    second = oracle.as_kind(diffusers.StableDiffusionImg2ImgPipeline, stock)
    theirs, seen = draw(second, image=enlarged, strength=0.5, steps=6), []
    hires = {"hires_scale": 1.5, "hires_upscaler": upscaler, "hires_steps": 3, "hires_strength": 0.5}
    ours = draw_ours(oracle.load_ours(checkpoint), sampler="euler", progress=lambda *step: seen.append(step), **hires)
    assert_same_pictures(ours, theirs)
    assert list(dict.fromkeys(seen)) == [(done, 7) for done in range(8)]
    text = ours[0].info["parameters"]
    for field in ("Size: 64x64", "Hires upscale: 1.5", f"upscaler: {upscaler.title()}", "Denoising strength: 0.5"):
        assert field in text


@pytest.fixture(scope="module")
def refiner(tmp_path_factory):
    path = tmp_path_factory.mktemp("refiner") / "refiner.safetensors"
    return path, add_ons.write_refiner(path)


def test_the_refiner_as_a_file_and_as_a_folder(checkpoint, refiner, tmp_path):
    base, (path, weights) = oracle.pipeline("sdxl", checkpoint("sdxl")), refiner
    unet = assemble(weights, path, None, lambda spec: Dtypes(), None).unet
    unet.register_to_config(sample_size=64, addition_time_embed_dim=32)
    unet.add_time_proj.num_channels = 32
    encoder = oracle.text_encoder(weights, "open_clip", projected=True)
    parts = (base.vae, None, encoder, None, base.tokenizer_2, unet, base.scheduler)
    settings = {"requires_aesthetics_score": True, "force_zeros_for_empty_prompt": False, "add_watermarker": False}
    second = diffusers.StableDiffusionXLImg2ImgPipeline(*parts, **settings)
    second.save_pretrained(tmp_path)
    theirs = draw(second, image=draw(base, denoising_end=0.25, output_type="latent"), denoising_start=0.25)
    for source in (path, tmp_path):
        ours = draw_ours(oracle.load_ours(checkpoint, "sdxl", refiner=source), schedule="trailing", refiner_start=0.25)
        assert_same_pictures(ours, theirs)
    assert reference.levels_apart(ours[0], draw(base)[0]).mean() > 2
    assert f"Refiner: {tmp_path.name}" in ours[0].info["parameters"]


@pytest.mark.slow
def test_a_new_strength_or_switch_captures_nothing(checkpoint, refiner):
    live, eager = (oracle.load_ours(checkpoint, "sdxl", graphs, refiner=refiner[0]) for graphs in (True, False))
    for strength, start in ((0.7, 0.6), (0.9, 0.4)):
        options = {"hires_scale": 1.5, "hires_strength": strength, "refiner_start": start}
        assert_same_pictures(draw_ours(live, **options), draw_ours(eager, **options))
    steps = ["unet_step", "unet_step"]  # one for each size
    assert oracle.captures(live) == ["refiner_step", "refiner_text_encoder", "text_encoder", *steps, "vae_decode"]


def test_bad_settings(checkpoint, refiner):
    with pytest.raises(sdgraph.InputError, match="is SDXL refiner, and can't refine SD 1.x"):
        oracle.load_ours(checkpoint, refiner=refiner[0])
    pipe = oracle.load_ours(checkpoint)
    for options, message in [
        ({"refiner_start": 0.5}, "needs --refiner"),
        ({"hires_steps": 5}, "needs --hires_scale"),
        ({"hires_scale": 8, "height": 1024}, "from 1 to 4,096"),
        ({"hires_scale": 2, "init_image": add_ons.picture(0)}, "is for txt2img"),
    ]:
        with pytest.raises(sdgraph.InputError, match=message):
            pipe(**options)
