"""`--from-png` with text as other programs write it. A double paints."""

import io
import json
import struct
import zlib

import pytest
from PIL import ExifTags, Image
from PIL.PngImagePlugin import PngInfo
from safetensors.numpy import save_file

from sdgraph.api.control import ControlOptions
from sdgraph.api.infotext_reading import UNREAD, pairs
from sdgraph.api.input_pictures import texts_in
from tests.cli.test_cli import cli  # noqa: F401
from tests.jobs.test_batch_work import drawn

# ruff: noqa: F811

FIELDS = "Steps: 3, Sampler: Euler, CFG scale: 5, Seed: 1, Size: 64x96, Model: demo, RNG: CPU"
TEXT = f"un café {'一' * 200}\nNegative prompt: blue\n{FIELDS}"


def png(path, **texts):
    chunks = PngInfo()
    for name, text in texts.items():
        chunks.add_text(name, text)
    Image.new("RGB", (8, 8)).save(path, pnginfo=chunks)
    return path


@pytest.fixture
def again(cli, tmp_path):
    def run(fields, *flags, status=0):
        path = png(tmp_path / "made.png", parameters=f"a red circle\n{FIELDS}, {fields}")
        return cli("--from-png", path, "--strict", *flags, status=status)

    return run


@pytest.mark.parametrize("suffix", ["jpg", "webp", "png"])
@pytest.mark.parametrize("endian", "<>")
def test_an_exif_comment_in_any_encoding(tmp_path, suffix, endian):
    comments = [b"UNICODE\0" + TEXT.encode(encoding) for encoding in ("utf-16-be", "utf-16-le", "utf-16", "utf-8")]
    comments += [prefix + TEXT.encode() + b"\0" for prefix in (b"ASCII\0\0\0", bytes(8), b"")]
    for comment in comments:
        exif = Image.Exif()
        exif.endian, exif.get_ifd(ExifTags.IFD.Exif)[ExifTags.Base.UserComment] = endian, comment
        Image.new("RGB", (8, 8)).save(path := tmp_path / f"made.{suffix}", exif=exif.tobytes())
        assert texts_in(path)["parameters"] == TEXT, comment[:12]


def test_text_in_other_places(tmp_path):
    picture, exif = Image.new("RGB", (8, 8)), Image.Exif()
    picture.save(tmp_path / "comment.jpg", comment=TEXT.encode())
    exif[ExifTags.Base.ImageDescription] = TEXT.encode()
    picture.save(tmp_path / "description.jpg", exif=exif)
    png(tmp_path / "capital.png", Parameters=TEXT)
    png(tmp_path / "utf8-in-latin1.png", parameters=TEXT.encode())
    picture.save(data := io.BytesIO(), "PNG")
    body = b"tEXtparameters\0" + TEXT.encode()
    chunk = struct.pack(">I", len(body) - 4) + body + struct.pack(">I", zlib.crc32(body))
    (tmp_path / "after-the-pixels.png").write_bytes(data.getvalue()[:-12] + chunk + data.getvalue()[-12:])
    assert {path.name: texts_in(path)["parameters"] for path in tmp_path.iterdir()} == {
        path.name: TEXT for path in tmp_path.iterdir()
    }
    ours = "Ã©\nSteps: 1, sdgraph format: 4"  # these letters are also the UTF-8 bytes of another
    assert texts_in(png(tmp_path / "ours.png", parameters=ours))["parameters"] == ours


def test_no_field_is_lost_after_json_or_stray_words():
    found = pairs('Hashes: {"a": "1", "b": "2"}, Civitai resources: [{"x":1,"y":2}], Note: a, b, Seed: 4, Name: [x] y')
    wanted = {"Hashes": '{"a": "1", "b": "2"}', "Civitai resources": '[{"x":1,"y":2}]', "Note": "a", UNREAD: "b"}
    assert found == wanted | {"Seed": "4", "Name": "[x] y"}


@pytest.mark.parametrize(
    "fields, wanted",
    [
        (
            "Sampler: DPM++ 2M Karras, Denoising strength: 0.4, Hires resize: 128x160, Hires upscaler: Latent",
            {"sampler": "dpmpp_2m", "schedule": "karras", "hires_size": (160, 128), "hires_strength": 0.4},
        ),
        ("Hires resize: 128x0, Hires upscale: 3", {"hires_size": (192, 128), "hires_scale": 1}),
        ("Hires upscale: 3, Hires resize: 0x0", {"hires_size": None, "hires_scale": 3}),
        ("Hires Module 1: Use same choices, Hires CFG Scale: 2, Hires upscale: 2", {"hires_guidance": 2}),
        (
            "Variation seed: 9, Variation seed strength: 0.25",
            {"seed": 1, "variation_seed": 9, "variation_strength": 0.25},
        ),
        ("CFG scale: 1, Distilled CFG Scale: 3.5", {"scale": 3.5}),
        ("Discard penultimate sigma: True", {"penultimate_sigma": "discard"}),
        ("Schedule type: Beta, Beta schedule alpha: 0.6, Version: f2.0.1v1.10.1", {"schedule": "beta"}),
        ("Schedule type: Beta, Version: v1.10.1", {"schedule": "beta_linear"}),
    ],
)
def test_fields_that_are_followed(cli, again, fields, wanted):
    again(fields)
    assert drawn(cli, *wanted) == [tuple(wanted.values())]
    cli("--from-png", cli.out / "samples" / "00000.png")  # and so is our own text for them
    assert drawn(cli, *wanted) == [tuple(wanted.values())]


@pytest.mark.parametrize(
    "fields", ["Beta schedule alpha: 0.5", "Distilled CFG Scale: 3.5", "Hires upscaler: 4x-UltraSharp", "ENSD: 31337"]
)
def test_fields_that_are_refused_by_name(again, fields):
    assert fields in again(f'Hashes: {{"a": "1", "b": "2"}}, {fields}', status=2)


def test_a_controlnet_unit(cli, again, tmp_path):
    save_file({}, tmp_path / "net.safetensors")
    files = ["--controlnet", tmp_path / "net.safetensors", "--control_image", png(tmp_path / "hint.png")]
    unit = (
        'ControlNet 0: "Module: {}, Model: net [0a1b2c3d], Weight: 0.5, Resize Mode: Crop and Resize, '
        "Processor Res: 384, Threshold A: 50.0, Threshold B: 150.0, Guidance Start: 0.0, Guidance End: 1.0, "
        'Pixel Perfect: False, Control Mode: ControlNet is more important{}"'
    )
    wanted = (0.5, 0, 1, ControlOptions("canny:50,150", 384, "control", "auto", "crop"))
    again(unit.format("canny", ""), *files)
    assert cli.requests[0].settings.image_conditions("control")[0][1:] == wanted
    cli("--from-png", cli.out / "samples" / "00000.png", *files)
    assert cli.requests[0].settings.image_conditions("control")[0][1:] == wanted
    assert "'reference_only' is not supported" in again(unit.format("reference_only", ""), *files, status=2)
    assert "Hr Option: Low res only" in again(unit.format("none", ", Hr Option: Low res only"), *files, status=2)


@pytest.mark.parametrize("version, wanted", [(3, "none"), (4, "inpaint")])
def test_an_older_picture_had_no_inpaint_preprocessor(cli, tmp_path, version, wanted):
    save_file({}, net := tmp_path / "inpaint.safetensors")
    unit = 'ControlNet 0: "Model: inpaint, Weight: 1.0, Guidance Start: 0.0, Guidance End: 1.0"'
    path = png(tmp_path / "made.png", parameters=f"x\n{FIELDS}, {unit}, sdgraph format: {version}")
    pictures = [part for flag in ("from-png", "init-img", "mask", "control_image") for part in (f"--{flag}", path)]
    cli("--controlnet", net, *pictures, command="img2img")
    assert drawn(cli, "control_preprocessor") == [((wanted,),)]


def comfy_graph(text="a red circle", **changes):
    sampler = {
        "seed": 5,
        "steps": 2,
        "cfg": 3.5,
        "sampler_name": "dpmpp_2m",
        "scheduler": "sgm_uniform",
        "denoise": 1.0,
    }
    sampler |= {"model": ["8", 0], "positive": ["3", 0], "negative": ["4", 0], "latent_image": ["5", 0]}
    lora = {"lora_name": "sd1\\ink.safetensors", "strength_model": 0.8, "strength_clip": 0.8}
    nodes = [
        ("CheckpointLoaderSimple", {"ckpt_name": "demo.safetensors"}),
        ("CLIPSetLastLayer", {"stop_at_clip_layer": -2, "clip": ["8", 1]}),
        ("CLIPTextEncode", {"text": text, "clip": ["2", 0]}),
        ("CLIPTextEncode", {"text": "blue", "clip": ["2", 0]}),
        ("EmptyLatentImage", {"width": 64, "height": 96, "batch_size": 1}),
        ("KSampler", sampler | changes),
        ("VAEDecode", {"samples": ["6", 0], "vae": ["1", 2]}),
        ("LoraLoader", lora | {"model": ["1", 0], "clip": ["1", 1]}),
    ]
    return {str(number): {"class_type": kind, "inputs": inputs} for number, (kind, inputs) in enumerate(nodes, 1)}


def test_a_comfyui_picture(cli, tmp_path):
    save_file({}, tmp_path / "ink.safetensors")
    exif = Image.Exif()
    exif[ExifTags.Base.Model] = f"prompt:{json.dumps(comfy_graph())}"
    Image.new("RGB", (8, 8)).save(tmp_path / "made.webp", exif=exif)
    for path in (png(tmp_path / "made.png", prompt=json.dumps(comfy_graph())), tmp_path / "made.webp"):
        cli("--from-png", path, "--strict", "--lora_dir", tmp_path)
        names = ("prompt", "negative_prompt", "seed", "steps", "scale", "sampler", "schedule", "width", "height")
        assert drawn(cli, *names) == [("a red circle", "blue", 5, 2, 3.5, "dpmpp_2m", "trailing", 64, 96)]
        assert (cli.options.clip_skip, cli.options.loras) == (2, ((str(tmp_path / "ink.safetensors"), 0.8),))


@pytest.mark.parametrize(
    "texts, message",
    [
        ({"prompt": comfy_graph() | {"9": {"class_type": "FreeU", "inputs": {}}}}, "can't follow: FreeU"),
        ({"prompt": comfy_graph(model=["99", 0])}, "ComfyUI workflow is incomplete"),
        ({"prompt": comfy_graph(denoise=0.5)}, "KSampler's denoise: 0.5"),
        ({"prompt": comfy_graph(sampler_name="euler_ancestral")}, "own form of the sampler: euler_ancestral"),
        ({"prompt": comfy_graph("a (red:1.2) circle")}, "ComfyUI's prompt weights: (red:1.2)"),
        ({"workflow": {"nodes": []}}, "has ComfyUI's own record"),
        ({"invokeai_metadata": {"seed": 1}}, "has InvokeAI's own record"),
        ({"parameters": {"sui_image_params": {}}}, "has SwarmUI's own record"),
    ],
)
def test_what_cant_be_followed_of_another_programs_record_is_named(cli, tmp_path, texts, message):
    path = png(tmp_path / "made.png", **{name: json.dumps(value) for name, value in texts.items()})
    assert message in cli("--from-png", path, "--strict", status=2)
