"""Input pictures, img2img and inpainting."""

import io

import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import sdgraph
from sdgraph.api.input_pictures import open_mask, open_picture
from sdgraph.api.request import Settings
from tests import oracle, reference

INIT = Image.open(reference.FOLDER / "sd1" / "init.png").convert("RGB")
MASK = Image.fromarray(np.pad(np.full((32, 24), 255, np.uint8), ((8, 24), (16, 24))))
REPAINTED = np.asarray(MASK) > 0


def saved(picture, kind="PNG", **options):
    picture.save(data := io.BytesIO(), kind, **options)
    return io.BytesIO(data.getvalue())


@pytest.mark.parametrize(
    "file, colour",
    [
        (saved(Image.new("L", (4, 4), 90)), (90, 90, 90)),
        (saved(Image.new("I;16", (4, 4), 90 * 257)), (90, 90, 90)),
        (saved(Image.new("F", (4, 4), 0.2), "TIFF"), (51, 51, 51)),
        (saved(Image.new("RGBA", (4, 4), (255, 0, 0, 0))), (255, 255, 255)),
        (saved(Image.new("LA", (4, 4), (0, 128))), (127, 127, 127)),
        (saved(Image.new("RGB", (4, 4), (0, 0, 255)).quantize()), (0, 0, 255)),
        (saved(Image.new("RGB", (4, 4), (0, 0, 255)).quantize(), transparency=0), (255, 255, 255)),
        (saved(Image.new("CMYK", (4, 4), (255, 0, 0, 0)), "TIFF"), (0, 255, 255)),
    ],
)
def test_every_mode_becomes_the_right_rgb(file, colour):
    assert open_picture(file).getpixel((1, 1)) == colour


def test_exif_rotation_masks_and_bad_files(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 6
    assert np.array_equal(open_picture(saved(INIT.rotate(90), exif=exif)), INIT)
    assert np.asarray(open_mask(saved(Image.new("RGBA", (2, 2), (255, 255, 255, 0))))).max() == 0
    for bad in (tmp_path / "none.png", io.BytesIO(b"text"), io.BytesIO(saved(INIT).getvalue()[:200])):
        with pytest.raises(sdgraph.InputError, match="can't read"):
            open_picture(bad)


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return sdgraph.load(checkpoint("sd1"), reference.config("sd1"), device="cpu", use_graph=False)


@pytest.mark.parametrize(
    "size, given, worked",
    [
        ((700, 520), {}, (640, 512)),
        ((9, 30), {}, (64, 64)),
        ((4032, 3024), {}, (1152, 832)),
        ((700, 350), {"width": 256}, (256, 128)),
        ((700, 350), {"width": 72, "height": 80}, (72, 80)),
    ],
)
def test_any_size_gets_a_working_size(pipe, size, given, worked):
    assert Settings(init_image=Image.new("RGB", size), **given).resolved(pipe._info).size == worked


def test_euler_img2img_matches_diffusers(checkpoint, pipe):
    stock = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(oracle.pipeline("sd1", checkpoint("sd1")))
    stock.scheduler = diffusers.EulerDiscreteScheduler(**oracle.SCHEDULE)
    ours = oracle.draw_ours(pipe, init_image=INIT, strength=0.6, steps=5, sampler="euler")
    reference.assert_same_pictures(ours, oracle.draw(stock, image=INIT, strength=0.6, steps=5))


@pytest.mark.parametrize("strength", [0, 0.01, 1])
def test_the_ends_of_the_strength_range_work(pipe, strength):
    again = oracle.draw_ours(pipe, "another prompt", init_image=INIT, strength=strength)
    unchanged = np.array_equal(oracle.draw_ours(pipe, init_image=INIT, strength=strength)[0], again[0])
    assert unchanged == (strength < 1)


@pytest.mark.parametrize("channels", [4, 9])
@pytest.mark.parametrize("backend", ["eager", pytest.param("fx", marks=pytest.mark.slow)])
def test_inpainting_matches_diffusers(tmp_path, channels, backend):
    weights, key = reference.state_dict("sd1"), "model.diffusion_model.input_blocks.0.0.weight"
    weights[key] = torch.cat([weights[key], weights[key].flip(0), weights[key].flip(2)], 1)[:, :channels].contiguous()
    save_file(weights, path := tmp_path / "m.safetensors")
    config = tmp_path / "m.yaml"
    config.write_text(reference.config("sd1").read_text().replace("in_channels: 4", f"in_channels: {channels}"))
    stock = diffusers.StableDiffusionInpaintPipeline.from_pipe(oracle.pipeline("sd1", path, config))
    stock.scheduler = diffusers.EulerDiscreteScheduler(**oracle.SCHEDULE)
    pipe = sdgraph.load(path, device="cpu", backend=backend, precision="full", strict=True)
    (ours,) = oracle.draw_ours(pipe, init_image=INIT, mask=MASK, strength=0.8, steps=5, sampler="euler")
    (theirs,) = oracle.draw(stock, image=INIT, mask_image=MASK, strength=0.8, steps=5)
    reference.assert_same_pictures([np.asarray(ours)[REPAINTED]], [theirs[REPAINTED]])
    assert np.array_equal(np.asarray(ours)[~REPAINTED], np.asarray(INIT)[~REPAINTED])
    assert {stage["backend"] for stage in pipe.runner.report()["stages"]} == {backend}
    assert oracle.draw_ours(pipe, steps=1)[0].size == (64, 64)  # it does text to image too


def test_unreadable_exif_costs_no_pixels(tmp_path):
    Image.new("RGB", (8, 8), "teal").save(tmp_path / "init.png", exif=b"Exif\0\0not a tiff header")
    assert open_picture(tmp_path / "init.png").getpixel((0, 0)) == (0, 128, 128)


@pytest.mark.parametrize(
    "sampler, steps, taken", [("euler", 1, 1), ("euler", 20, 16), ("ddim", 1, 1), ("ddim", 20, 15)]
)
def test_a1111s_step_count(pipe, sampler, steps, taken):
    totals, options = set(), {"sampler": sampler, "steps": steps, "strength": 0.75, "img2img_steps": "a1111"}
    pipe(init_image=Image.new("RGB", (64, 64)), progress=lambda _, total: totals.add(total), **options)
    assert totals == {taken}
