"""What people's saved A1111 and Forge requests ask for. Doubles paint."""

import json

import pytest
from PIL import Image
from safetensors.numpy import save_file

from sdgraph.api.a1111_names import schedule_named
from sdgraph.api.control import PREPROCESSORS, ControlOptions, from_a1111
from sdgraph.serve.a1111_api import parameters_of
from tests.serving import as_text, decoded, painted_server

BODY = {"width": 64, "height": 64, "seed": 7, "steps": 3}
PHOTO, WHITE = as_text(Image.new("RGB", (40, 20), "teal")), as_text(Image.new("L", (40, 20), 255))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("files")
    for name in ("nets/edges", "nets/inpaint", "upscalers/RealESRGAN_x4plus", "upscalers/4x-Sharp", "private"):
        (folder / name).parent.mkdir(exist_ok=True)
        save_file({}, folder / f"{name}.safetensors")
    return folder


@pytest.fixture(scope="module")
def server(folder):
    with painted_server(
        folders={"controlnet": str(folder / "nets")}, options={"upscaler_dir": str(folder / "upscalers")}
    ) as running:
        yield running


def post(server, route="txt2img", status=200, **body):
    reply = server.http.post(f"/sdapi/v1/{route}", json=body if route.startswith("extra") else BODY | body)
    assert reply.status_code == status, reply.text
    return reply.json()


def latest(server):
    return server.studio.requests[-1].settings


def unit(**fields):
    return {"alwayson_scripts": {"ControlNet": {"args": [{"model": "edges", "image": PHOTO} | fields]}}}


def test_the_lists_have_what_requests_may_name(server):
    def names(route, key="name"):
        return {entry[key] for entry in server.http.get(f"/sdapi/v1/{route}").json()}

    assert names("samplers") >= {"DPM++ SDE", "DPM++ 2S a", "DPM2", "DPM2 a", "DPM++ 2M SDE Heun", "Restart"}
    assert names("schedulers", "label") >= {"Beta", "Simple", "Normal"}
    assert names("upscalers") == {"None", "Lanczos", "Nearest", "4x-Sharp", "RealESRGAN_x4plus"}
    assert all(map(schedule_named, names("schedulers") | names("schedulers", "label")))
    modules = server.http.get("/controlnet/module_list").json()
    assert set(modules["module_list"]) >= {"canny", "tile_resample", "inpaint_only", "depth_midas"}
    assert [slider["value"] for slider in modules["module_detail"]["canny"]["sliders"]] == [512, 100, 200]
    offered = {from_a1111({"module": module}).preprocessor.split(":")[0] for module in modules["module_list"][:-1]}
    assert offered == set(PREPROCESSORS) and modules["module_list"][-1] == "ip-adapter-auto"


def test_built_in_scripts_change_nothing_and_others_are_named(server):
    idle = {"Seed": [-1, False, -1, 0, 0, 0], "Sampler": [20, "DPM++ 2M", "Automatic"], "Refiner": [False, "", 0.8]}
    idle |= {"Extra options": [], "Comments": [], "FreeU": [{"enabled": False}]}
    post(server, alwayson_scripts={name: {"args": args} for name, args in idle.items()})
    assert (server.studio.requests[-1].items[0].seed, latest(server).steps, latest(server).sampler) == (7, 3, "euler")
    for name, args in (("Extra options", [False, 2]), ("ADetailer", [{"ad_model": "face"}])):
        assert name in post(server, status=400, alwayson_scripts={name: {"args": args}})["detail"]


def test_variations(server):
    info = json.loads(post(server, subseed=100, subseed_strength=0.2, batch_size=3)["info"])
    assert (info["all_seeds"], info["all_subseeds"]) == ([7, 7, 7], [100, 101, 102])
    assert "Variation seed: 102, Variation seed strength: 0.2" in info["infotexts"][2]
    assert json.loads(post(server, subseed=100, batch_size=2)["info"])["all_seeds"] == [7, 8]


def test_the_hires_fix_takes_forges_scale_and_only_listed_networks(server, folder):
    post(server, enable_hr=True, hr_cfg=1.5, hr_upscaler="R-ESRGAN 4x+")
    wanted = 1.5, str(folder / "upscalers" / "RealESRGAN_x4plus.safetensors")
    assert (latest(server).hires_guidance, latest(server).hires_upscaler) == wanted
    for name in (str(folder / "private.safetensors"), "../private"):
        assert "4x-Sharp" in post(server, status=400, enable_hr=True, hr_upscaler=name)["detail"]


@pytest.mark.parametrize(
    "fields, wanted",
    [
        ({"module": "canny", "threshold_a": -1}, ControlOptions("canny:100,200", 512)),
        ({"module": "canny", "threshold_a": 30, "pixel_perfect": True}, ControlOptions("canny:30,200")),
        ({"module": "tile_resample", "threshold_a": 2, "control_mode": 1}, ControlOptions("tile:2", mode="prompt")),
        ({"module": "none", "union_control_type": "Hard Edge"}, ControlOptions(type="hard_edge")),
    ],
)
def test_a_units_options(server, fields, wanted):
    post(server, **unit(**fields))
    assert [one.options for one in latest(server).image_conditions("control") if one] == [wanted]


def test_a_units_mask_is_for_inpainting(server):
    post(server, **unit(model="inpaint", module="inpaint_global_harmonious", mask=WHITE))
    (options,) = (one.options for one in latest(server).image_conditions("control") if one)
    assert (options.preprocessor, options.mask.size, options.mask.getextrema()) == ("inpaint", (64, 64), (255, 255))
    post(server, "img2img", init_images=[PHOTO], mask=WHITE, **unit(module="inpaint_only", image=None))
    assert "inpaint" in latest(server).control_preprocessor
    for fields in ({"module": "inpaint_only", "mask": WHITE}, {"module": "reference_only"}, {"control_mode": 7}):
        assert post(server, status=400, **unit(**fields))["error"]["param"] == next(iter(fields))


def test_extra_single_image(server, folder):
    def size(**body):
        return decoded(post(server, "extra-single-image", image=PHOTO, **body)["image"]).size

    assert size(upscaler_1="4x-Sharp", upscaling_resize=2.5) == (96, 48)
    assert (latest(server).upscaler, latest(server).init_image.size) == (
        str(folder / "upscalers" / "4x-Sharp.safetensors"),
        (40, 20),
    )
    to_size = {"upscaler_1": "Lanczos", "resize_mode": 1, "upscaling_resize_w": 64, "upscaling_resize_h": 64}
    assert (size(**to_size), size(**to_size, upscaling_crop=False)) == ((64, 64), (128, 64))
    for body in (
        {"gfpgan_visibility": 1},
        {"upscaler_2": "Nearest", "extras_upscaler_2_visibility": 0.5},
        {"upscaler_1": "Latent"},
        {"upscaling_resize_w": 5000, "resize_mode": 1, "upscaler_1": "Lanczos"},
    ):
        assert post(server, "extra-single-image", 400, image=PHOTO, **body)["error"]["param"] == next(iter(body))


def test_png_info_keeps_a_samplers_schedule_and_the_hires_size():
    fields = parameters_of("a fox\nSteps: 3, Sampler: DPM++ 2M Karras, Denoising strength: 0.5, Hires resize: 128x160")
    wanted = {"Sampler": "DPM++ 2M", "Schedule type": "Karras", "Hires resize-1": "128", "Hires resize-2": "160"}
    assert fields.items() >= wanted.items()
