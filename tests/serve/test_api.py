"""The two APIs, through their public clients. The pictures are painted by a double."""

import io
import json
import shutil
import subprocess
import sys
from datetime import datetime

import openai
import pytest
import webuiapi
from PIL import Image

from sdgraph._errors import InputError
from sdgraph.host.paths import bundled
from sdgraph.serve.a1111_fields import Img2Img, Txt2Img
from sdgraph.serve.access import Access
from sdgraph.serve.openai_api import Generation
from tests.doubles.painter import seed_of
from tests.serving import as_text, decoded, painted_server, until

TXT2IMG, IMG2IMG, GENERATIONS = "/sdapi/v1/txt2img", "/sdapi/v1/img2img", "/v1/images/generations"


@pytest.fixture(scope="module")
def server():
    with painted_server(side=512, steps=60, images=8, body_mb=1) as running:
        yield running


@pytest.fixture
def webui(server):
    return webuiapi.WebUIApi(baseurl=f"{server.url}/sdapi/v1")


def test_openai_client(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    reply = client.images.generate(prompt="é (x)", model="dall-e-2", n=2, size="64x128", extra_body={"seed": 7})
    pictures = [decoded(entry.b64_json) for entry in reply.data]
    assert [(seed_of(picture), picture.size) for picture in pictures] == [(7, (64, 128)), (8, (64, 128))]
    assert pictures[1].info["parameters"].startswith("é (x)\nSteps: 50, Sampler: DDIM, CFG scale: 3.0, Seed: 8,")
    url = client.images.generate(prompt="x", response_format="url", output_format="webp").data[0].url
    assert decoded(url.removeprefix("data:image/webp;base64,")).format == "WEBP"
    assert [model.id for model in client.models.list()] == ["demo"]
    with pytest.raises(openai.BadRequestError) as refusal:
        client.images.generate(prompt="x", background="transparent")
    assert refusal.value.param == "background"
    assert client.images.generate(prompt="x", style="vivid", quality="hd").data


def test_openai_edits_repaint_what_is_transparent(server):
    client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused", max_retries=0)
    holed = Image.new("RGBA", (64, 64), "white")
    holed.paste((0, 0, 0, 0), (8, 8, 24, 40))
    files = {}
    for name, picture in (("holed", holed), ("whole", Image.new("RGB", (64, 64), "blue"))):
        picture.save(data := io.BytesIO(), "PNG")
        files[name] = (f"{name}.png", data.getvalue())
    for given in ({"image": files["holed"]}, {"image": [files["whole"]], "mask": files["holed"]}):
        reply = client.images.edit(prompt="x", n=2, quality="high", extra_body={"seed": 5}, **given)
        assert [seed_of(decoded(entry.b64_json)) for entry in reply.data] == [5, 6]
        assert server.studio.requests[-1].settings.mask.getbbox() == (8, 8, 24, 40)
    client.images.edit(prompt="x", image=files["whole"], size="128x64", extra_body={"strength": 0.4})
    settings = server.studio.requests[-1].settings
    assert (settings.mask, settings.strength, settings.size) == (None, 0.4, (128, 64))
    for given, field in (({"image": [files["whole"]] * 2}, "image"), ({"image": files["whole"], "n": "x"}, "n")):
        with pytest.raises(openai.BadRequestError) as refusal:
            client.images.edit(prompt="x", **given)
        assert refusal.value.param == field


def test_an_rgba_mask_is_its_alpha(server):
    for brush in ("white", "black"):
        (mask := Image.new("RGBA", (64, 64))).paste(brush, (16, 16, 32, 48))
        body = {"init_images": [as_text(Image.new("RGB", (64, 64)))], "mask": as_text(mask), "mask_blur": 0}
        server.http.post(IMG2IMG, json=body | {"inpaint_full_res": False, "width": 64, "height": 64})
        assert server.studio.requests[-1].settings.mask.getbbox() == (16, 16, 32, 48)


@pytest.mark.parametrize(
    "number", ["NaN", "-Infinity", "1e999", "-1", "9" * 400, "9" * 5000], ids=lambda text: text[:9]
)
def test_odd_numbers_get_valid_json_and_no_500(server, number):
    def refuse(constant):
        raise AssertionError(f"{constant} is not JSON")

    start = f'"prompt": "x", "init_images": ["{as_text(Image.new("RGB", (8, 8)))}"]'
    start += ', "enable_hr": true, "width": 16, "height": 16'
    fields = [(TXT2IMG, Txt2Img), (IMG2IMG, Img2Img), (GENERATIONS, Generation)]
    for path, field in [(path, field) for path, kind in fields for field in (*kind.model_fields, "subseed", "new")]:
        body = f'{{{start}, "override_settings": {{"new": {number}}}, "{field}": {number}}}'
        reply = server.http.post(path, content=body, headers={"content-type": "application/json"})
        assert reply.status_code < 500, (path, field)
        json.loads(reply.text, parse_constant=refuse)


def test_unknown_fields_are_ignored_and_logged_once(server, caplog):
    for _ in range(2):
        assert server.http.post(TXT2IMG, json={"a_future_field": 3, "override_settings": {"an_option": 1}}).is_success
    assert caplog.text.count("'a_future_field'") == caplog.text.count("'an_option'") == 1


def test_each_request_gets_one_line(server, capsys):
    replies = [server.http.post(TXT2IMG, json={"steps": steps}) for steps in (1, 0)]
    printed = []
    until(
        lambda: (
            printed.extend(capsys.readouterr().out.splitlines()) or replies[1].headers["x-request-id"] in str(printed)
        )
    )
    lines = {line["id"]: line for line in map(json.loads, printed)}
    ours = [lines[reply.headers["x-request-id"]] for reply in replies]
    assert [(line["path"], line["status"], line["outcome"]) for line in ours] == [
        (TXT2IMG, 200, "done"),
        (TXT2IMG, 400, "refused"),
    ]
    assert ours[0]["seconds"] > 0 and datetime.fromisoformat(ours[0]["time"]).tzinfo


def test_a1111_client(server, webui):
    result = webui.txt2img(prompt="x", seed=5, batch_size=2, n_iter=2, sampler_name="DPM++ 2M Karras", steps=3)
    assert [seed_of(picture) for picture in result.images] == result.info["all_seeds"] == [5, 6, 7, 8]
    assert "Steps: 3, Sampler: DPM++ 2M, Schedule type: Karras, CFG scale: 7.0, Seed: 8" in result.info["infotexts"][3]
    assert webui.txt2img().info["seed"] != webui.txt2img().info["seed"]
    for sampler in webui.get_samplers():
        assert f"Sampler: {sampler['name']}," in webui.txt2img(sampler_name=sampler["name"]).info["infotexts"][0]
    assert webui.util_get_current_model() == webui.get_sd_models()[0]["title"] == "demo.safetensors"
    assert webui.get_progress()["progress"] == 0


def test_inpainting_only_the_masked_part(server, webui):
    picture, mask = Image.new("RGB", (300, 200), "blue"), Image.new("L", (300, 200))
    for image, colour in ((picture, "red"), (mask, 255)):
        image.paste(colour, (100, 50, 140, 90))
    flags = {"seed": 0x00FF00, "width": 64, "height": 64, "mask_blur": 0, "inpaint_full_res_padding": 20}
    result = webui.img2img(images=[picture], mask_image=mask, denoising_strength=0.5, **flags).image
    expected = picture.copy()
    expected.paste((0, 255, 0), (100, 50, 140, 90))
    assert result.tobytes() == expected.tobytes()
    settings = server.studio.requests[-1].settings
    red, _, blue = settings.init_image.getpixel((32, 32))
    assert blue > 200 > 50 > red, "fill must cover what was there"
    assert settings.strength == 0.5 and settings.mask.point(lambda v: 255 * (v > 127)).getbbox() == (16, 16, 48, 48)


@pytest.mark.parametrize(
    ("path", "fields", "named"),
    [
        *[(TXT2IMG, {field: True}, field) for field in ("tiling", "restore_faces")],
        (TXT2IMG, {"subseed_strength": 1.5}, "subseed_strength"),
        (TXT2IMG, {"alwayson_scripts": {"ADetailer": {"args": [True]}}}, "'ADetailer' is not supported"),
        (TXT2IMG, {"enable_hr": True, "hr_upscaler": "SwinIR"}, "'SwinIR' is not supported; it must be one of Latent"),
        (TXT2IMG, {"enable_hr": True, "hr_scale": 5}, "hr_scale must be a number from 1 to 4"),
        (TXT2IMG, {"enable_hr": True, "hr_prompt": "other"}, "hr_prompt"),
        (TXT2IMG, {"enable_hr": True, "hr_prompt": "another"}, "hr_prompt"),
        (TXT2IMG, {"enable_hr": True, "hr_additional_modules": ["vae.safetensors"]}, "hr_additional_modules"),
        (TXT2IMG, {"override_settings": {"skip_early_cond": 0.2}}, "skip_early_cond"),
        (TXT2IMG, {"override_settings": {"sd_vae_decode_method": "TAESD"}}, "sd_vae_decode_method"),
        (TXT2IMG, {"override_settings": {"forge_additional_modules": ["vae.safetensors"]}}, "name a VAE in sd_vae"),
        (TXT2IMG, {"save_images": True, "send_images": False}, "no --outdir"),
        (TXT2IMG, {"sampler_name": "DPM adaptive"}, "sampler_name"),
        (TXT2IMG, {"scheduler": "KL Optimal"}, "scheduler"),
        (TXT2IMG, {"sampler_name": "Euler a", "eta": 0.3}, "eta"),
        (TXT2IMG, {"override_settings": {"randn_source": "GPU"}}, 'must be "CPU"'),
        (TXT2IMG, {"width": 1024}, "--max_side"),
        (TXT2IMG, {"width": 0}, "width"),
        (GENERATIONS, {"size": "64x100"}, "multiple of 8"),
        (TXT2IMG, {"steps": 61}, "--max_steps"),
        (TXT2IMG, {"steps": "many"}, "steps"),
        (TXT2IMG, {"batch_size": 3, "n_iter": 3}, "--max_images"),
        (TXT2IMG, {"seed": 2**63}, "seed"),
        (TXT2IMG, {"cfg_scale": float("nan")}, "cfg_scale"),
        (TXT2IMG, {"prompt": "\ud800"}, "prompt"),
        (TXT2IMG, {"prompt": "<lora:demo:1>"}, "--lora_dir"),
        (IMG2IMG, {"init_images": ["bm90IGEgcGljdHVyZQ=="]}, "init_images"),
        (IMG2IMG, {"init_images": [as_text(Image.new("1", (6000, 6000)))]}, "pixels"),
        (IMG2IMG, {"init_images": [as_text(Image.new("1", (8, 8)))], "resize_mode": 3}, "resize_mode"),
        (GENERATIONS, {"size": "big"}, "size"),
        (GENERATIONS, {"n": 0}, "pictures"),
        (GENERATIONS, {"background": "transparent"}, "background"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refusals_name_the_field(server, path, fields, named):
    before, body = len(server.studio.requests), json.dumps({"prompt": "x", **fields})
    reply = server.http.post(path, content=body, headers={"content-type": "application/json"})
    assert reply.status_code == 400 and named in reply.json()["detail"]
    assert len(server.studio.requests) == before


def test_large_bodies_are_refused_with_or_without_a_length(server):
    body, headers = json.dumps({"prompt": "x" * 2**20}).encode(), {"content-type": "application/json"}
    for content in (body, iter([body])):
        assert server.http.post(TXT2IMG, content=content, headers=headers).status_code == 413


def test_models_and_loras_come_only_from_their_folders(tmp_path):
    for folder in ("models", "loras"):
        (tmp_path / folder).mkdir()
    for name in ("models/other", "loras/style", "outside"):
        shutil.copy(bundled("ckpt", "demo.safetensors"), tmp_path / f"{name}.safetensors")
    with painted_server(folders={"ckpt": tmp_path / "models"}, options={"lora_dir": str(tmp_path / "loras")}) as server:
        post = server.http.post
        for name in ("../outside", "../outside.safetensors", str(tmp_path / "outside.safetensors")):
            assert post(GENERATIONS, json={"prompt": "x", "model": name}).status_code == 404
            assert post("/sdapi/v1/options", json={"sd_model_checkpoint": name}).status_code == 404
            assert post(TXT2IMG, json={"prompt": f"<lora:{name}:1>"}).status_code == 400
        assert not server.studio.requests
        assert post("/sdapi/v1/options", json={"sd_model_checkpoint": "other.safetensors [abc]"}).status_code == 200
        assert "Model: other," in post(TXT2IMG, json={"prompt": "<lora:style:0.5>"}).json()["info"]
        assert server.studio.painters[-1].options.ckpt == str(tmp_path / "models/other.safetensors")


def test_a_key_guards_all_but_health():
    with painted_server(key="sesame") as server:
        get = server.http.get
        assert get("/health").status_code == 200
        for path in ("/page/state", "/metrics", "/report", "/sdapi/v1/options"):
            assert get(path).status_code == get(path, headers={"authorization": "Bearer no"}).status_code == 401
        assert get("/metrics", headers={"authorization": "Bearer sesame"}).status_code == 200
        assert webuiapi.WebUIApi(baseurl=f"{server.url}/sdapi/v1", username="me", password="sesame").txt2img().images


def test_other_web_sites_are_refused(server):
    for headers in ({"origin": "http://site.invalid"}, {"sec-fetch-site": "cross-site"}, {"host": "site.invalid"}):
        assert server.http.post("/sdapi/v1/interrupt", headers=headers).status_code == 403
    assert server.http.post("/sdapi/v1/interrupt", headers={"origin": server.url}).status_code == 200


def test_another_address_needs_a_key_or_an_opt_out():
    for host in ("0.0.0.0", "", "::"):
        with pytest.raises(InputError, match="--api_key"):
            Access(host)
        assert Access(host, key="k").key and Access(host, open_to_all=True).open_to_all
    with pytest.raises(InputError, match="empty"):
        Access("0.0.0.0", key="")


def test_a_missing_extra_is_one_line_and_imports_nothing_heavy():
    code = (
        "import sys; sys.modules.update(dict.fromkeys(['fastapi', 'torch']))\n"
        "from sdgraph.cli.main import main; main(['serve'])"
    )
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 2 and done.stderr.count("\n") == 1 and "sdgraph[serve]" in done.stderr
