"""Union, small, shuffle and inpaint ControlNets, A1111's control modes, and the preprocessors."""

import importlib.util
import warnings
from types import SimpleNamespace

import cv2
import diffusers
import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file

import sdgraph
from sdgraph.api.request import Settings
from sdgraph.formats.config import read_config
from sdgraph.models.controlnet import load_controlnet
from sdgraph.models.filling import Storage
from sdgraph.pipeline import hints
from tests import add_ons, oracle, reference
from tests.oracle import draw, draw_ours
from tests.pipeline.test_controlnet import HINT, XL, controlled
from tests.reference import assert_same_pictures

MASK = Image.fromarray(np.pad(np.full((32, 32), 255, np.uint8), 16))


@pytest.fixture(scope="module")
def stock(checkpoint):
    return oracle.pipeline("sd1", checkpoint("sd1"))


@pytest.fixture(scope="module")
def network(stock):
    return add_ons.controlnet(stock.unet)


@pytest.fixture(scope="module")
def pipe(checkpoint, network, tmp_path_factory):
    save_file(network.state_dict(), path := tmp_path_factory.mktemp("nets") / "control_v11p_sd15_inpaint.safetensors")
    return oracle.load_ours(checkpoint, controlnet=path)


@pytest.fixture(scope="module")
def stock_xl(checkpoint):
    return oracle.pipeline("sdxl", checkpoint("sdxl"))


def loaded(path, name="sd1"):
    return load_controlnet(path, read_config(reference.config(name)), Storage())


def test_a_union_controlnet_gives_diffusers_picture_from_one_graph(checkpoint, stock_xl, tmp_path):
    width = stock_xl.unet.config.block_out_channels[0]
    sizes = {"num_control_type": 7, "num_trans_channel": width, "num_proj_channel": width}
    network = add_ons.controlnet(stock_xl.unet, kind=diffusers.ControlNetUnionModel, **sizes)
    network.spatial_ch_projs.weight.data.normal_(std=0.01)  # it starts as zeros
    save_file(network.state_dict(), tmp_path / "union.safetensors")
    theirs = oracle.as_kind(diffusers.StableDiffusionXLControlNetUnionPipeline, stock_xl, controlnet=network)
    live = oracle.load_ours(checkpoint, "sdxl", use_graph=True, controlnet=tmp_path / "union.safetensors")
    made = []
    for ours, mode in (({"control_type": "depth"}, 1), ({"control_preprocessor": "tile"}, 6)):
        made += draw_ours(live, control_image=HINT, control_scale=0.8, steps=2, **ours, **XL)
        wanted = draw(theirs, control_image=[HINT], control_mode=[mode], controlnet_conditioning_scale=0.8, steps=2)
        assert_same_pictures(made[-1:], wanted)
    assert reference.levels_apart(*made).mean() > 1 and oracle.captures(live).count("unet_step") == 1
    with pytest.raises(sdgraph.InputError, match="no type inpaint.*ProMax"):
        draw_ours(live, control_image=HINT, control_type="inpaint")


@torch.no_grad()
def test_a_small_controlnet_has_a_middle_attention_without_blocks(stock_xl, tmp_path):
    levels = len(stock_xl.unet.config.block_out_channels)
    network = add_ons.controlnet(
        stock_xl.unet, down_block_types=["DownBlock2D"] * levels, transformer_layers_per_block=0
    )
    save_file(network.state_dict(), tmp_path / "small.safetensors")
    ours, hint = loaded(tmp_path / "small.safetensors", "sdxl"), torch.rand(1, 3, 64, 64)
    vector = torch.randn(1, network.config.projection_class_embeddings_input_dim)
    inputs = {"sample": torch.randn(1, 4, 8, 8), "timestep": 500, "encoder_hidden_states": torch.randn(1, 77, 192)}
    inputs["added_cond_kwargs"] = {"text_embeds": vector, "time_ids": vector[:, :0]}
    got = ours.network(controlnet_cond=ours.hint_encoder(hint), **inputs).mid_block_res_sample
    torch.testing.assert_close(got, network(controlnet_cond=hint, **inputs).mid_block_res_sample)


@pytest.mark.parametrize(
    "name, in_yaml, pools",
    [
        ("control_v11e_sd15_Shuffle (1)", None, True),
        ("style", "global_average_pooling: True", True),
        ("shuffle", "global_average_pooling: False", False),
        ("edges", "only_mid_control: False", False),
    ],
)
def test_the_shuffle_model_is_known_by_its_yaml_or_name(network, tmp_path, name, in_yaml, pools):
    save_file(network.state_dict(), tmp_path / f"{name}.safetensors")
    if in_yaml:
        (tmp_path / f"{name}.yaml").write_text(f"model:\n  target: cldm.cldm.ControlLDM\n  params:\n    {in_yaml}\n")
    assert loaded(tmp_path / f"{name}.safetensors").pools is pools


@pytest.mark.parametrize("mode", ["prompt", "control"])
def test_control_modes_weigh_the_residuals_as_a1111_does(pipe, stock, network, mode):
    def weigh(_, inputs, output):
        halves = torch.tensor([mode == "prompt", 1.0]).view(2, 1, 1, 1)  # the negative prompt's half comes first
        *down, middle = (one * halves * 0.825 ** (12 - n) for n, one in enumerate([*output[0], output[1]]))
        return down, middle

    with network.register_forward_hook(weigh):
        theirs = draw(controlled(stock, network), image=HINT, steps=2)
    assert_same_pictures(draw_ours(pipe, control_image=HINT, control_mode=mode, steps=2), theirs)


def test_the_inpaint_controlnet_sees_minus_one_under_the_mask(pipe, caplog):
    plain, seen = torch.tensor(np.array(HINT)).permute(2, 0, 1)[None] / 255, []
    masked = plain.clone()
    masked[..., 16:48, 16:48] = -1
    img2img = {"init_image": HINT, "mask": MASK}
    with pipe._model.controlnets[0].hint_encoder.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0])):
        for options in (img2img, {"control_mask": MASK}, img2img | {"control_preprocessor": "none"}):
            draw_ours(pipe, control_image=HINT, steps=1, **options)
        assert "nothing to inpaint" not in caplog.text
        draw_ours(pipe, control_image=HINT, steps=1)
    assert "nothing to inpaint" in caplog.text
    torch.testing.assert_close(seen, [masked, masked, plain, plain])


def hint_for(picture, size=(64, 64), union=None, **options):
    settings = Settings.given(control_image=picture, width=size[0], height=size[1], **options)
    encoder = SimpleNamespace(conv_in=SimpleNamespace(in_channels=3))
    controlnet = SimpleNamespace(hint_encoder=encoder, is_bgr=False, name="net", union=union)
    pixels = hints.hint_pixels(settings.image_conditions("control")[0], settings, controlnet)
    return (pixels[0].permute(1, 2, 0) * 255).round().numpy()


def test_the_preprocessors_without_a_network():
    levels, large = np.array(HINT), add_ons.picture(1, (128, 128))
    edges = cv2.Canny(levels, 20, 60)
    assert 0 < edges.mean() < 128 and (hint_for(HINT, control_preprocessor="canny:20,60") == edges[..., None]).all()
    small = hint_for(HINT, (128, 128), control_preprocessor="canny:20,60", control_resolution=64)
    assert (small[..., 0] == np.array(Image.fromarray(edges).resize((128, 128), Image.Resampling.LANCZOS))).all()
    assert (hint_for(HINT, control_preprocessor="invert") == 255 - levels).all()
    assert (hint_for(HINT, control_preprocessor="tile_resample") == levels).all()
    shrunk = cv2.resize(np.array(large), (32, 32), interpolation=cv2.INTER_AREA)
    assert np.abs(hint_for(large, (32, 32), control_preprocessor="tile:4") - shrunk).max() <= 1
    assert (hint_for(HINT, (32, 64), control_resize="crop") == levels[:, 16:48]).all()
    assert hint_for(HINT, union=True, control_preprocessor="inpaint", control_mask=MASK)[16:48, 16:48].max() == 0


def test_a_preprocessor_of_controlnet_aux(tmp_path, monkeypatch):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        from controlnet_aux import lineart

    torch.manual_seed(0)
    for name in ("sk_model.pth", "sk_model2.pth"):
        torch.save(lineart.Generator(3, 1, 3).state_dict(), tmp_path / name)
    monkeypatch.setattr(lineart, "hf_hub_download", lambda repository, name, **_: tmp_path / name)
    monkeypatch.setattr(
        hints, "_aux_processor", hints._aux_processor.__wrapped__
    )  # so that no later test gets this one
    detector = lineart.LineartDetector.from_pretrained(str(tmp_path))
    wanted = np.array(detector(HINT, coarse=True, detect_resolution=64, image_resolution=64))
    assert wanted.std() > 1 and (hint_for(HINT, control_preprocessor="lineart_coarse") == wanted).all()
    (tmp_path / "sk_model.pth").unlink()
    with pytest.raises(sdgraph.InputError, match="can't load the lineart_coarse preprocessor"):
        hint_for(HINT, control_preprocessor="lineart_coarse")


@pytest.mark.parametrize(
    "options, message",
    [
        ({"control_preprocessor": "reference_only"}, "'reference_only' is not supported"),
        ({"control_preprocessor": "tile:1,2"}, "must have the form tile:1"),
        ({"control_preprocessor": "canny:0"}, "from 1 to 255"),
        ({"control_preprocessor": "canny"}, "pip install opencv-python-headless"),
        ({"control_preprocessor": "openpose"}, "pip install controlnet_aux"),
        ({"control_preprocessor": "inpaint"}, "needs a mask"),
        ({"control_preprocessor": "tile", "control_mask": MASK}, "needs --control_preprocessor inpaint"),
        ({"control_mode": "guess"}, "choose from balanced"),
        ({"control_resolution": 8}, "at least 64"),
    ],
)
def test_bad_requests(pipe, monkeypatch, options, message):
    monkeypatch.setattr(importlib.util, "find_spec", lambda name: None)
    with pytest.raises(sdgraph.InputError, match=message):
        pipe(control_image=HINT, **options)
