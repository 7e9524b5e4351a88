"""What each of A1111's clients sends at its default settings, as its source has it. The pictures are a double's."""

import json
import shutil

import pytest
from PIL import Image

from sdgraph.host.paths import bundled
from tests import add_ons
from tests.serving import as_text, decoded, painted_server

PICTURE = as_text(add_ons.picture(0))
MASK = as_text(Image.new("L", (64, 64), 255))


@pytest.fixture
def server(tmp_path):
    for name in ("vaes/soft", "nets/canny", "nets/depth", "models/refiner", "embeddings/ink"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        shutil.copy(bundled("ckpt", "demo.safetensors"), tmp_path / f"{name}.safetensors")
    (tmp_path / "saved").mkdir()
    folders = {"ckpt": "models", "vae": "vaes", "controlnet": "nets", "out": "saved"}
    options = {"embeddings_dir": str(tmp_path / "embeddings")}
    with painted_server(folders={k: str(tmp_path / v) for k, v in folders.items()}, options=options) as running:
        running.get = lambda path: running.http.get(_route(path)).raise_for_status().json()
        running.post = lambda path, body: running.http.post(_route(path), json=body).raise_for_status().json()
        yield running


def _route(path):
    return path if path.startswith("/") else f"/sdapi/v1/{path}"


def names(server, path, key="name"):
    return [entry[key] for entry in server.get(path)]


def test_sillytavern(server, tmp_path):
    assert server.get("options")["sd_model_checkpoint"] in names(server, "sd-models", "title")
    assert "DDIM" in names(server, "samplers") and "karras" in names(server, "schedulers")
    assert names(server, "upscalers")[0] == "None" and "Latent" in names(server, "latent-upscale-modes")
    assert names(server, "sd-vae", "model_name") == ["soft.safetensors"]
    server.post("options", {"sd_model_checkpoint": "demo.safetensors"})
    assert server.get("progress")["progress"] == server.get("progress")["state"]["job_count"] == 0
    body = {"url": server.url, "auth": "", "prompt": "x", "negative_prompt": "y", "sampler_name": "DDIM", "steps": 20}
    body |= {"scheduler": "normal", "cfg_scale": 7, "width": 512, "height": 512, "restore_faces": False}
    body |= {"enable_hr": False, "hr_upscaler": "Latent", "hr_scale": 2, "hr_second_pass_steps": 0}
    body |= {"denoising_strength": 0.7, "clip_skip": 1, "override_settings": {"CLIP_stop_at_last_layers": 1}}
    body |= {"override_settings_restore_afterwards": True, "save_images": True, "send_images": True}
    body |= {"do_not_save_grid": False, "do_not_save_samples": False, "hr_additional_modules": []}
    picture = decoded(server.post("txt2img", body)["images"][0])
    assert picture.size == (512, 512) and Image.open(tmp_path / "saved" / "00000.png").tobytes() == picture.tobytes()
    assert server.studio.requests[-1].settings.schedule is None
    body |= {"enable_hr": True, "override_settings": {"CLIP_stop_at_last_layers": 2, "sd_vae": "soft.safetensors"}}
    picture = decoded(server.post("txt2img", body)["images"][0])
    assert picture.size == (1024, 1024)
    assert all(field in picture.info["parameters"] for field in ("Clip skip: 2", "VAE: soft", "Hires upscale: 2"))


def test_the_photoshop_plug_in(server):
    server.post("options", {"inpainting_mask_weight": 1})
    assert {"inpainting_mask_weight", "CLIP_stop_at_last_layers", "sd_vae"} <= server.get("options").keys()
    assert list(server.get("embeddings")["loaded"]) == ["ink"] and server.get("loras") == []
    assert server.get("/controlnet/settings")["control_net_unit_count"] and server.get("/controlnet/version")["version"]
    assert not server.get("/controlnet/module_list?alias_names=true")["module_detail"]["none"]["model_free"]
    body = {"selection_info": {"left": 0}, "alwayson_scripts": {}, "prompt": "x", "original_prompt": "x", "steps": 20}
    body |= {"clip_skip": 1, "sampler_index": names(server, "samplers")[0], "width": 512, "height": 512, "seed": "-1"}
    body |= {"denoising_strength": 0.5, "batch_size": 1, "cfg_scale": 7, "mask_blur": 4, "use_sharp_mask": "x"}
    body |= {"prompt_shortcut_ui_dict": {}, "uniqueDocumentId": "a", "restore_faces": False, "tiling": False}
    inpaint = {"mask": MASK, "expanded_mask": MASK, "inpaint_full_res": False, "inpainting_fill": 1}
    redraw = {"init_images": [PICTURE]}
    for route, more in (("txt2img", {}), ("img2img", redraw), ("img2img", redraw | inpaint)):
        reply = server.post(route, body | more | {"mode": route})
        read = server.post("png-info", {"image": f"data:image/png;base64,{reply['images'][0]}"})
        assert f"Seed: {json.loads(reply['info'])['seed']}," in read["info"].splitlines()[-1]
        assert read["parameters"]["Size-1"] == "512"
    unit = {"enabled": False, "input_image": "", "mask": "", "module": "", "model": "", "weight": 1, "lowvram": True}
    unit |= {"resize_mode": "Crop and Resize", "processor_res": 512, "control_mode": "Balanced", "pixel_perfect": True}
    model = server.get("/controlnet/model_list")["model_list"][1]
    units = [unit | {"enabled": True, "input_image": PICTURE, "model": model, "module": "none", "weight": 0.5}, unit]
    reply = server.post(
        "txt2img", body | {"alwayson_scripts": {"controlnet": {"args": units}}, "controlnet_units": units}
    )
    assert 'ControlNet 0: "Model: depth, Weight: 0.5' in decoded(reply["images"][0]).info["parameters"]


def test_the_krita_plug_in(server):
    assert server.get("/queue/status") is not None and "controlnet" in server.get("scripts")["txt2img"]
    assert server.get("face-restorers") == server.get("prompt-styles") == server.get("hypernetworks") == []
    assert server.get("/controlnet/control_types")["control_types"]["All"]["model_list"] == ["None", "canny", "depth"]
    options = {"sd_model_checkpoint": "demo.safetensors", "sd_vae": "None"}
    body = {"width": 725, "height": 512, "prompt": "x", "batch_size": 1, "n_iter": 1, "cfg_scale": 7, "seed": -1}
    body |= {"subseed": -1, "subseed_strength": 0.0, "sampler_name": "", "steps": 20, "override_settings": options}
    hires = {"enable_hr": True, "hr_upscaler": "Latent", "hr_resize_x": 1133, "hr_resize_y": 800}
    assert decoded(server.post("txt2img", body)["images"][0]).size == (720, 512)
    assert decoded(server.post("txt2img", body | hires | {"denoising_strength": 0.7})["images"][0]).size == (1128, 800)
    body |= {"init_images": [as_text(Image.new("RGB", (64, 64), (60, 90, 200)))], "seed": 0xC03030}
    body["override_settings"] |= {"img2img_color_correction": True}
    for more in ({}, {"mask": MASK, "inpainting_mask_invert": 0, "inpainting_fill": 1, "inpaint_full_res": 0}):
        red, _, blue = decoded(server.post("img2img", body | more)["images"][0]).getpixel((9, 9))
        assert blue > 150 > red, "the red result takes the input's colour"


def test_open_webui_and_librechat(server):
    server.post("options", server.get("options") | {"sd_model_checkpoint": ""})
    assert server.post("txt2img", {"prompt": "x", "batch_size": 1, "width": 512, "height": 512, "steps": 50})["images"]
    body = {"prompt": "x", "negative_prompt": "y", "cfg_scale": 4.5, "steps": 22, "width": 1024, "height": 1024}
    info = json.loads(server.post("txt2img", body)["info"])
    assert info["width"] == 1024 and info["infotexts"][0].startswith("x\nNegative prompt: y")


@pytest.mark.parametrize(
    "fields, sampler, schedule",
    [
        ({"sampler_name": "DPM++ 2M"}, "dpmpp_2m", "karras"),
        ({"sampler_name": "DPM++ 2M", "scheduler": "Uniform"}, "dpmpp_2m", None),
        ({"sampler_name": "DPM++ 3M SDE"}, "dpmpp_3m_sde", "exponential"),
        ({"sampler_name": "DPM++ 2M SDE Karras", "scheduler": "uniform"}, "dpmpp_2m_sde", "karras"),
        ({"sampler_index": "k_euler_a", "scheduler": "sgm_uniform"}, "euler_a", "trailing"),
        ({"scheduler": "Align Your Steps"}, "euler", "ays"),
    ],
)
def test_samplers_and_schedules_mean_what_they_do_in_a1111(server, fields, sampler, schedule):
    server.post("txt2img", fields)
    settings = server.studio.requests[-1].settings
    assert (settings.sampler, settings.schedule) == (sampler, schedule)


def test_add_ons_come_only_from_their_folders(server, tmp_path):
    outside = str(shutil.copy(bundled("ckpt", "demo.safetensors"), tmp_path / "outside.safetensors"))
    for name in (outside, "../outside"):
        unit = {"alwayson_scripts": {"ControlNet": {"args": [{"model": name, "image": PICTURE}]}}}
        for body in (unit, {"refiner_checkpoint": name}, {"override_settings": {"sd_vae": name}}):
            assert server.http.post("/sdapi/v1/txt2img", json=body).status_code == 404
    unit = {"model": "canny", "image": PICTURE, "module": "reference_only"}
    refusal = server.http.post("/sdapi/v1/txt2img", json={"alwayson_scripts": {"controlnet": {"args": [unit]}}})
    assert "'reference_only' is not supported" in refusal.json()["detail"] and not server.studio.requests
