"""Upscaler networks, against spandrel's own networks on whole pictures."""

import importlib.util

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import sdgraph
from sdgraph.api.request import Item, Request
from sdgraph.api.upscale_settings import UpscaleSettings
from sdgraph.host.input_files import content_hash
from sdgraph.jobs.picture_files import encode
from tests import add_ons, oracle
from tests.cli.test_cli import cli  # noqa: F401
from tests.oracle import draw_ours
from tests.reference import assert_ran_on, assert_same_pictures, levels_apart

# ruff: noqa: F811


@torch.no_grad()
def applied(network, picture):
    pixels = network(torch.tensor(np.array(picture)).permute(2, 0, 1)[None] / 255)[0]
    return Image.fromarray((pixels.clamp(0, 1) * 255).round().byte().permute(1, 2, 0).numpy())


def noise(width, height):
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (height, width, 3), dtype=np.uint8))


@pytest.fixture
def network(tmp_path):
    return add_ons.upscaler(tmp_path / "2x.pth")


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return oracle.load_ours(checkpoint)


def test_all_tiles_replay_one_graph_and_leave_no_seam(network, tmp_path):
    upscaler, seen = sdgraph.load_upscaler(tmp_path / "2x.pth", device="cpu", strict=True), []
    for picture in (noise(371, 200), noise(192, 193)):
        result = upscaler(picture, progress=lambda *counts: seen.append(counts))
        assert_same_pictures([result], [applied(network, picture)], mean=0.01)
    assert_ran_on(report := upscaler.runner.report(), "fx")
    assert [(stage["stage"], stage["captures"], stage["replays"]) for stage in report["stages"]] == [("upscaler", 1, 7)]
    assert seen[:7] == [(done, 6) for done in range(7)]


def test_esrgan_is_captured(tmp_path):
    from spandrel.architectures.ESRGAN import ESRGAN

    torch.manual_seed(0)
    network = ESRGAN(num_filters=8, num_blocks=1, scale=4).eval()
    network.model[-1].bias.data.fill_(0.5)
    network.model[-1].weight.data *= 8
    save_file(network.state_dict(), tmp_path / "4x.safetensors")
    upscaler = sdgraph.load_upscaler(tmp_path / "4x.safetensors", device="cpu", strict=True)
    assert_same_pictures([upscaler(noise(21, 17))], [wanted := applied(network, noise(21, 17))])
    assert np.array(wanted).std((0, 1)).max() > 3
    assert_ran_on(upscaler.runner.report(), "fx")


def test_other_factors_and_transparency(network, tmp_path):
    upscaler, picture = sdgraph.load_upscaler(tmp_path / "2x.pth", device="cpu", use_graph=False), noise(20, 10)
    twice = applied(network, applied(network, picture))
    assert_same_pictures([upscaler(picture, scale=3)], [twice.resize((60, 30), Image.Resampling.LANCZOS)])
    clear = picture.copy()
    clear.putalpha(90)
    assert upscaler(clear).getchannel("A").getextrema() == (90, 90)
    assert_same_pictures([upscaler(clear).convert("RGB")], [applied(network, picture)])
    with pytest.raises(sdgraph.InputError, match="the limit is 268,435,456"):
        upscaler(Image.new("RGB", (1100, 1100)), scale=16)


def test_the_hires_fix_encodes_the_networks_picture(pipe, network, tmp_path):
    options, seen, file = {"steps": 1, "hires_scale": 2}, [], tmp_path / "2x.pth"
    with pipe._model.vae.encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        (made,) = draw_ours(pipe, hires_upscaler=file, **options)
    encoded = ((seen[0][0].permute(1, 2, 0) + 1) * 127.5).round().byte()
    assert_same_pictures([encoded], [applied(network, draw_ours(pipe, steps=1)[0])])
    assert all(part in made.info["parameters"] for part in ("Hires upscaler: 2x,", f"2x: {content_hash(file)}"))
    other = add_ons.upscaler(file, seed=1)  # the file changes, and a worker is asked only to enlarge
    settings = UpscaleSettings(init_image=noise(9, 9), width=18, height=18, upscaler=str(file))
    assert_same_pictures(pipe._render(Request((Item("", 0),), settings), None), [applied(other, noise(9, 9))])
    assert levels_apart(applied(other, noise(9, 9)), applied(network, noise(9, 9))).mean() > 1


def test_a_name_is_looked_up_and_read_back_from_the_text(cli, tmp_path):
    (tmp_path / "models" / "upscale_models").mkdir(parents=True)
    add_ons.upscaler(file := tmp_path / "models" / "upscale_models" / "RealESRGAN_x4plus.pth")
    small = ["--n_samples", 1, "--n_iter", 1, "--hires_scale", 2]
    cli(*small, "--hires_upscaler", "R-ESRGAN 4x+", "--models_dir", tmp_path / "models")
    assert cli.requests[0].settings.hires_upscaler == str(file)
    made = cli.out / "samples" / "00000.png"
    cli("--from-png", made, "--upscaler_dir", file.parent)
    assert cli.requests[0].settings.hires_upscaler == str(file)
    assert "no upscaler named 'RealESRGAN_x4plus'" in cli("--from-png", made, status=2)


def test_the_command_keeps_names_and_text_and_overwrites_nothing(cli, network, tmp_path):
    (tmp_path / "photos").mkdir()
    (picture := noise(12, 8)).info["parameters"] = "a fox\nSteps: 2, Seed: 1"
    (tmp_path / "photos" / "Strand {é}.v2.png").write_bytes(encode(picture))
    flags = [tmp_path / "photos", "--upscaler", "2x", "--upscaler-dir", tmp_path, "--device", "cpu"]
    cli(*flags, command="upscale")
    cli(*flags, "--scale", 1.5, command="upscale")
    first, second = (Image.open(cli.out / f"Strand {{é}}.v2{ending}.png") for ending in ("", "-2"))
    assert_same_pictures([first], [applied(network, picture)])
    assert (first.info["parameters"], second.size) == (picture.info["parameters"], (18, 12))
    assert "can't read" in cli(tmp_path / "absent.png", *flags[1:], command="upscale", status=2)


def test_wrong_files_and_a_missing_package_are_named(pipe, checkpoint, network, tmp_path, monkeypatch):
    for upscaler, message in [
        (checkpoint("sd1"), "not an upscaler, but a checkpoint"),
        ("esrgan", "choose from latent"),
    ]:
        with pytest.raises(sdgraph.InputError, match=message):
            pipe(hires_scale=2, hires_upscaler=upscaler, progress=lambda *_: pytest.fail("it began to sample"))
    find_spec = importlib.util.find_spec
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None if name == "spandrel" else find_spec(name))
    with pytest.raises(sdgraph.InputError, match="pip install spandrel"):
        sdgraph.load_upscaler(tmp_path / "2x.pth")
