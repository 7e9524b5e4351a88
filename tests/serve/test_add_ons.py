"""A real server whose requests choose ControlNets, a VAE and a refiner, and one with a diffusers pipeline."""

import shutil

import pytest
import torch
from safetensors.torch import save_file

import sdgraph
from sdgraph.models.checkpoint import under
from tests import add_ons, oracle, reference, seeded_weights
from tests.census import transformers as census
from tests.serving import as_text, decoded, real_server

pytestmark = pytest.mark.slow

BODY = {"prompt": oracle.PROMPT, "seed": 42, "steps": 4, "cfg_scale": 5, "width": 64, "height": 64}


def test_each_request_gets_the_librarys_picture_from_one_worker(checkpoint, tmp_path):
    unet, hint = oracle.pipeline("sd1", checkpoint("sd1")).unet, add_ons.picture(1)
    other = seeded_weights.state_dict(reference.FOLDER / "sd1" / "manifest.tsv", 99)
    nets, vaes, models = (tmp_path / name for name in ("nets", "vaes", "models"))
    for seed, name in enumerate(("canny", "depth")):
        add_ons.controlnet(unet, seed).save_pretrained(nets / name)
    for folder, weights in ((vaes, under(other, "first_stage_model.")), (models, other)):
        folder.mkdir()
        save_file(weights, folder / "other.safetensors")
    shutil.copy(reference.config("sd1"), models / "other.yaml")

    def units(*names):
        arguments = [{"model": name, "image": as_text(hint), "weight": 1 / (n + 1)} for n, name in enumerate(names)]
        return {"alwayson_scripts": {"controlnet": {"args": arguments}}}

    canny, both = {"controlnet": nets / "canny"}, {"controlnet": [nets / "depth", nets / "canny"]}
    cases = [
        (units("canny"), canny, {"control_image": hint}),
        (units("depth", "canny"), both, {"control_image": [hint, hint], "control_scale": [1, 0.5]}),
        (units("canny"), canny, {"control_image": hint}),
        ({"override_settings": {"sd_vae": "other"}}, {"vae": vaes / "other.safetensors"}, {}),
        ({"override_settings": {"CLIP_stop_at_last_layers": 2}}, {"clip_skip": 2}, {}),
        (
            {"refiner_checkpoint": "other", "refiner_switch_at": 0.5},
            {"refiner": models / "other.safetensors"},
            {"refiner_start": 0.5},
        ),
        ({"enable_hr": True, "hr_resize_x": 96}, {}, {"hires_scale": 1.5, "hires_strength": 0.75}),
    ]
    flags = ["--ckpt", checkpoint("sd1"), "--config", reference.config("sd1"), "--device", "cpu", "--warm", "64x64x1"]
    flags += ["--controlnet_dir", nets, "--vae_dir", vaes, "--ckpt_dir", models, "--precision", "full", "--strict"]
    with real_server(tmp_path, *map(str, flags)) as server:
        before = server.http.get("/report").json()["workers"][0]
        for fields, loaded, called in cases:
            picture = decoded(server.http.post("/sdapi/v1/txt2img", json=BODY | fields).json()["images"][0])
            wanted = oracle.draw_ours(oracle.load_ours(checkpoint, **loaded), sampler="euler", **called)
            reference.assert_same_pictures([picture], wanted)
            assert ("Refiner:" in picture.info["parameters"]) == ("refiner" in loaded)
        after = server.http.get("/report").json()["workers"][0]
    assert (after["pid"], after["fallbacks"]) == (before["pid"], [])


def test_a_diffusers_pipeline_is_served(tmp_path):
    torch.manual_seed(0)
    census.flux()[0].save_pretrained(folder := tmp_path / "flux")
    wanted = sdgraph.load(folder, device="cpu", use_graph=False)("a fox", steps=2, width=32, height=32)
    with real_server(
        tmp_path, "--ckpt", str(folder), "--device", "cpu", "--warm", "32x32x1", "--precision", "full"
    ) as server:
        body = {"prompt": "a fox", "seed": 42, "steps": 2, "width": 32, "height": 32}
        reference.assert_same_pictures(
            [decoded(server.http.post("/sdapi/v1/txt2img", json=body).json()["images"][0])], wanted
        )
        assert (
            "has no --sampler ddim" in server.http.post("/sdapi/v1/txt2img", json=body | {"sampler_name": "DDIM"}).text
        )
        stages = server.http.get("/report").json()["workers"][0]["stages"]
    assert all(stage["replays"] for stage in stages) and "transformer" in {stage["stage"] for stage in stages}
