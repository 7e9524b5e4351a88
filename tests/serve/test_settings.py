"""The server follows each setting of an A1111 request, or refuses it by name. The pictures are a double's."""

import os
import shutil
from pathlib import Path

import pytest
import webuiapi
from PIL import Image

from sdgraph.api import options as options_module
from sdgraph.api.options import ModelOptions
from sdgraph.api.request import ImageCondition, Settings, condition_settings
from sdgraph.host.paths import bundled
from sdgraph.serve.model_store import Listing
from sdgraph.serve.model_worker import ModelFiles
from tests.serving import as_text, decoded, painted_server

TXT2IMG = "/sdapi/v1/txt2img"
SMALL = {"width": 16, "height": 16}
RED, BLACK, WHITE = (as_text(Image.new("RGB", (16, 16), colour)) for colour in ("red", "black", "white"))
UNIT = {"model": "canny", "image": RED}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("nets/canny", "nets/depth", "models/ink", "face", "refiner"):
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / f"{name}.safetensors").symlink_to(bundled("ckpt", "demo.safetensors"))
    options = {"ip_adapters": (str(folder / "face.safetensors"),), "refiner": str(folder / "refiner.safetensors")}
    with painted_server(folders={"controlnet": folder / "nets", "ckpt": folder / "models"}, options=options) as running:
        yield running


def units(*arguments):
    return {"alwayson_scripts": {"controlnet": {"args": list(arguments)}}}


def settings_for(server, body, route=TXT2IMG):
    reply = server.http.post(route, json=SMALL | body)
    assert reply.is_success, reply.text
    return server.studio.requests[-1].settings


@pytest.mark.parametrize(
    "body, named",
    [
        (units(UNIT | {"guessmode": True}), "guessmode"),
        (units(UNIT | {"union_control_type": "Smell"}), "union_control_type"),
        (units(UNIT | {"input_mode": "batch"}), "input_mode"),
        (units(UNIT | {"mask": WHITE}), "leave it blank"),
        (units(UNIT | {"mask_image": WHITE}), "leave it blank"),
        (units(UNIT | {"image": {"image": RED, "mask": WHITE}}), "leave it blank"),
        (units(UNIT | {"image": [RED, WHITE]}), "leave it blank"),
        (units(UNIT | {"image": [{"image": RED}] * 2}), "one picture"),
        (units({"image": RED}), "names no model"),
        (units(*[UNIT | {"model": "face"}] * 2), "two units name the IP-Adapter face"),
        ({"alwayson_scripts": {"controlnet": {"args": UNIT}}}, '{"args": [...]}'),
        ({"alwayson_scripts": {"controlnet": [UNIT]}}, '{"args": [...]}'),
        ({"alwayson_scripts": {"controlnet": UNIT}}, '{"args": [...]}'),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_unit_that_cannot_be_followed_is_refused(server, body, named):
    reply = server.http.post(TXT2IMG, json=body)
    assert reply.status_code == 400 and named in reply.json()["detail"]


def test_only_the_unknown_fields_of_a_unit_are_logged(server, caplog):
    default = webuiapi.ControlNetUnit(Image.new("RGB", (16, 16), "red"), model="canny").to_dict()
    for unit in (default, UNIT | {"image": {"image": RED, "mask": BLACK}}, UNIT | {"image": [{"image": RED}]}):
        assert settings_for(server, units(unit)).control_image[0].getpixel((8, 8)) == (255, 0, 0)
    assert "ignores" not in caplog.text
    settings_for(server, units(UNIT | {"wieght": 0.5}))
    assert "'wieght'" in caplog.text


@pytest.mark.parametrize("crops, corner", [(True, (255, 0, 0)), (False, (0, 0, 0))])
def test_a_hint_is_cropped_to_the_inpainted_part_unless_the_unit_says_not_to(server, crops, corner):
    hint, mask = Image.new("RGB", (64, 64)), Image.new("L", (64, 64))
    hint.paste("red", (16, 16, 48, 48))
    mask.paste(255, (24, 24, 40, 40))
    body = {"init_images": [as_text(hint)], "mask": as_text(mask), "mask_blur": 0}
    body |= units(UNIT | {"image": as_text(hint), "inpaint_crop_input_image": crops})
    assert settings_for(server, body, "/sdapi/v1/img2img").control_image[0].getpixel((0, 0)) == corner


def test_each_guide_reaches_its_own_network(server):
    settings_for(server, units(UNIT, UNIT | {"model": "depth"}))
    settings = settings_for(server, units(UNIT | {"model": "depth", "weight": 0.5}, UNIT | {"model": "face"}))
    assert [guide and guide[1:4] for guide in settings.image_conditions("control")] == [None, (0.5, 0, 1)]
    assert [guide[1:4] for guide in settings.image_conditions("ip")] == [(1, 0, 1)]
    guides = [None, ImageCondition(Image.new("RGB", (8, 8)), 0.5, 0.1, 0.9)]
    assert Settings(**condition_settings("ip", guides)).image_conditions("ip") == guides


@pytest.mark.parametrize(
    "body, start",
    [
        ({}, 0.8),
        ({"refiner_switch_at": 0.5}, 0.5),
        ({"refiner_switch_at": 0}, 0.8),
        ({"refiner_checkpoint": "None"}, 1),
    ],
)
def test_a_request_can_move_or_turn_off_the_servers_own_refiner(server, body, start):
    assert settings_for(server, body).refiner_start == start


def test_a_hires_pass_may_repeat_the_first_passs_settings(server):
    body = {"enable_hr": True, "cfg_scale": 5, "hr_cfg": 5, "scheduler": "Karras", "hr_scheduler": "Karras"}
    assert settings_for(server, body | {"hr_additional_modules": ["Use same choices"]}).hires_scale == 2


@pytest.mark.parametrize("name", ["ink [v2]", "ink [v2].safetensors", "ink [v2].safetensors [0123abcd]"])
def test_a_name_with_brackets_is_not_taken_for_another_models(tmp_path, name):
    paths = [tmp_path / "ink.safetensors", tmp_path / "ink [v2].safetensors"]
    assert Listing("model", paths).find(name, "model") == paths[1]


@pytest.mark.parametrize(
    "names",
    [
        {"/m/a/ink.ckpt": "a/ink", "/m/b/ink.ckpt": "b/ink", "/m/b/oil.ckpt": "oil"},
        {"/m/ink.ckpt": "ink.ckpt", "/m/ink.safetensors": "ink.safetensors"},
        {"/data/m/ink.ckpt": "m/ink", "/data/m/old/ink.ckpt": "old/ink"},
        {"/m/ink.ckpt": "m/ink.ckpt", "/data/m/ink.ckpt": "data/m/ink"},
    ],
)
def test_each_file_is_listed_under_a_name_that_finds_it(names):
    listing = Listing("model", map(Path, names))
    assert listing.names() == list(names.values())
    assert [listing.find(name, "model") for name in listing.names()] == list(map(Path, names))


def test_a_file_that_is_also_reached_through_a_link_is_not_ambiguous(tmp_path):
    (tmp_path / "link").symlink_to(tmp_path)
    paths = [tmp_path / "link" / "ink.ckpt", tmp_path / "ink.ckpt"]
    assert Listing("model", paths).find("ink", "model") == paths[0]


def test_an_ambiguous_name_is_refused_and_each_candidate_can_be_named(tmp_path):
    names = ["sd1/soft", "sdxl/soft"]
    for name in names:
        (tmp_path / name).parent.mkdir()
        shutil.copy(bundled("ckpt", "demo.safetensors"), tmp_path / f"{name}.safetensors")
    with painted_server(folders={"vae": tmp_path, "controlnet": tmp_path}) as server:
        for body in ({"override_settings": {"sd_vae": "soft.safetensors"}}, units(UNIT | {"model": "soft"})):
            reply = server.http.post(TXT2IMG, json=SMALL | body)
            assert reply.status_code == 400 and reply.json()["detail"].endswith("choose from: sd1/soft, sdxl/soft")
        assert [vae["model_name"] for vae in server.http.get("/sdapi/v1/sd-vae").json()] == names
        assert server.http.get("/controlnet/model_list").json()["model_list"] == names
        assert server.http.get("/page/choices").json()["vaes"] == names
        for name in names:
            server.http.post("/sdapi/v1/options", json={"sd_vae": name}).raise_for_status()
            assert server.http.get("/sdapi/v1/options").json()["sd_vae"] == name
            settings_for(server, units(UNIT | {"model": name}))
            loaded, path = server.studio.painters[-1].options, str(tmp_path / f"{name}.safetensors")
            assert (loaded.vae, loaded.controlnets) == (path, (path,))


def test_overrides_stay_if_the_request_asks_for_that(server):
    def model(**body):
        return decoded(server.http.post(TXT2IMG, json=SMALL | body).json()["images"][0]).info["parameters"]

    ink = {"override_settings": {"sd_model_checkpoint": "ink"}}
    assert "Model: ink," in model(**ink) and "Model: demo," in model()
    assert "Model: ink," in model(**ink, override_settings_restore_afterwards=False) and "Model: ink," in model()
    server.http.post("/sdapi/v1/options", json={"sd_model_checkpoint": "demo"})


def test_a_models_files_are_listed_again_only_after_a_change(tmp_path, monkeypatch):
    model, yaml = tmp_path / "model.safetensors", tmp_path / "model.yaml"
    shutil.copy(bundled("ckpt", "demo.safetensors"), model)
    os.utime(tmp_path, (1, 1))
    located, locate = [], options_module.locate
    monkeypatch.setattr(options_module, "locate", lambda *names: located.append(names) or locate(*names))
    files, options = ModelFiles(), ModelOptions(ckpt=str(model))
    first = files.identities(options)
    assert files.identities(options) == first and list(first) == [model] and len(located) == 1
    shutil.copy(bundled("configs", "demo.yaml"), yaml)
    second = files.identities(options)
    assert list(second) == [model, yaml]
    yaml.write_text(yaml.read_text() + "\n")
    assert files.identities(options)[yaml] != second[yaml]
    model.unlink()
    assert files.identities(options) == {}
