"""ControlNets and IP-Adapters, against diffusers' pipelines."""

import functools
from dataclasses import replace

import diffusers
import pytest
import torch
import transformers
from diffusers.loaders.single_file_utils import convert_controlnet_checkpoint
from safetensors.torch import save_file

import sdgraph
from tests import add_ons, doubles, oracle, reference
from tests.add_ons import picture
from tests.oracle import draw, draw_ours
from tests.reference import assert_same_pictures

XL = {"schedule": "trailing"}  # the oracle's
HINT, OTHER = picture(1), picture(2, (90, 70))


def controlled(stock, networks):
    is_xl = isinstance(stock, diffusers.StableDiffusionXLPipeline)
    kind = diffusers.StableDiffusionXLControlNetPipeline if is_xl else diffusers.StableDiffusionControlNetPipeline
    return oracle.as_kind(kind, stock, controlnet=networks)


@pytest.fixture(scope="module")
def stock(checkpoint):
    return oracle.pipeline("sd1", checkpoint("sd1"))


@pytest.fixture(scope="module")
def files(stock, tmp_path_factory):
    folder = tmp_path_factory.mktemp("add-ons")
    add_ons.controlnet(stock.unet).save_pretrained(folder / "canny")
    save_file(add_ons.controlnet(stock.unet, 1).state_dict(), folder / "depth.safetensors")
    add_ons.image_encoder().save_pretrained(folder / "image_encoder")
    add_ons.save_ip_adapter(add_ons.ip_adapter(stock.unet, "plain"), folder / "plain.bin")
    add_ons.save_ip_adapter(add_ons.ip_adapter(stock.unet, "plus", 1), folder / "plus.safetensors")
    return folder


@pytest.mark.parametrize("name", ["sd1", "sd2-v", "sdxl"])
def test_every_layout_gives_diffusers_picture(checkpoint, tmp_path, name):
    stock, ours = oracle.pipeline(name, checkpoint(name)), XL if name == "sdxl" else {}
    network = add_ons.controlnet(stock.unet)
    network.save_pretrained(tmp_path / "folder")
    save_file(network.state_dict(), tmp_path / "diffusers.safetensors")
    torch.save(original := add_ons.original_layout(network, name), tmp_path / "original.pth")
    converted = convert_controlnet_checkpoint(dict(original), network.config)
    state = {key: value for key, value in network.state_dict().items() if "add_embedding" not in key}  # it drops those
    assert all(torch.equal(converted[key], value) for key, value in state.items())
    theirs = draw(controlled(stock, network), image=HINT, controlnet_conditioning_scale=0.8)
    for path in tmp_path.iterdir():
        pipe = oracle.load_ours(checkpoint, name, controlnet=path)
        assert_same_pictures(draw_ours(pipe, control_image=HINT, control_scale=0.8, **ours), theirs)
    assert reference.levels_apart(theirs[0], draw_ours(pipe, **ours)[0]).mean() > 2


def test_two_with_ranges_run_only_within_them_and_encode_their_hints_once(checkpoint, stock, files):
    both = controlled(stock, [add_ons.controlnet(stock.unet, seed) for seed in (0, 1)])
    ranges = {"control_guidance_start": [0.0, 0.25], "control_guidance_end": [0.5, 0.75]}
    theirs = draw(both, image=[HINT, OTHER], controlnet_conditioning_scale=[1.0, 0.5], **ranges)
    pipe, calls = oracle.load_ours(checkpoint, controlnet=[files / "canny", files / "depth.safetensors"]), []
    for number, net in enumerate(pipe._model.controlnets):
        net.network.register_forward_hook(lambda *_, number=number: calls.append(number))
        net.hint_encoder.register_forward_hook(lambda *_: calls.append("hint"))
    ranges = {"control_start": [0, 0.25], "control_end": [0.5, 0.75]}
    ours = draw_ours(pipe, control_image=[HINT, OTHER], control_scale=[1, 0.5], **ranges)
    assert_same_pictures(ours, theirs)
    assert calls == ["hint", "hint", 0, 0, 1, 1]
    text = 'ControlNet 1: "Model: depth, Weight: 0.5, Guidance Start: 0.25, Guidance End: 0.75"'
    assert text in ours[0].info["parameters"]
    alone = draw(controlled(stock, add_ons.controlnet(stock.unet, 1)), image=OTHER)
    assert_same_pictures(draw_ours(pipe, control_image=[None, OTHER]), alone)


@pytest.mark.parametrize(
    "changes",
    [
        {"down_block_types": ["DownBlock2D"] * 3, "mid_block_type": "UNetMidBlock2D"},
        {"global_pool_conditions": True},
        {"controlnet_conditioning_channel_order": "bgr"},
    ],
    ids=["small", "shuffle", "bgr"],
)
def test_other_kinds(checkpoint, stock, tmp_path, changes):
    (network := add_ons.controlnet(stock.unet, **changes)).save_pretrained(tmp_path)
    pipe = oracle.load_ours(checkpoint, controlnet=tmp_path)
    assert_same_pictures(draw_ours(pipe, control_image=HINT), draw(controlled(stock, network), image=HINT))


def test_with_an_input_picture(checkpoint, stock, files):
    kind, options = diffusers.StableDiffusionControlNetImg2ImgPipeline, {"control_image": HINT, "strength": 0.75}
    scheduler = diffusers.EulerDiscreteScheduler(**oracle.SCHEDULE)
    theirs = oracle.as_kind(kind, stock, controlnet=add_ons.controlnet(stock.unet), scheduler=scheduler)
    ours = draw_ours(
        oracle.load_ours(checkpoint, controlnet=files / "canny"), init_image=picture(3), sampler="euler", **options
    )
    assert_same_pictures(ours, draw(theirs, image=picture(3), controlnet_conditioning_scale=1.0, **options))


def adapted(checkpoint, name, kinds):
    stock = oracle.pipeline(name, checkpoint(name))
    processor = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    stock.register_modules(image_encoder=add_ons.image_encoder(), feature_extractor=processor)
    adapters = [add_ons.ip_adapter(stock.unet, kind, seed) for seed, kind in enumerate(kinds)]
    stock.load_ip_adapter(adapters, [""] * len(kinds), [""] * len(kinds), image_encoder_folder=None)
    return stock, adapters


def test_two_ip_adapters_and_a_range(checkpoint, files):
    stock, _ = adapted(checkpoint, "sd1", ["plain", "plus"])
    stock.set_ip_adapter_scale([0.6, 0.9])

    def end_the_first(pipeline, step, *_):
        pipeline.set_ip_adapter_scale([0.6 * (step < 1), 0.9])
        return {}

    theirs = draw(stock, ip_adapter_image=[OTHER, HINT], callback_on_step_end=end_the_first)
    pipe = oracle.load_ours(checkpoint, ip_adapter=[files / "plain.bin", files / "plus.safetensors"])
    ours = draw_ours(pipe, ip_image=[OTHER, HINT], ip_scale=[0.6, 0.9], ip_end=[0.5, 1])
    assert_same_pictures(ours, theirs)
    assert reference.levels_apart(ours[0], draw_ours(pipe)[0]).mean() > 2
    assert 'IP-Adapter 0: "Model: plain, Weight: 0.6' in ours[0].info["parameters"]


def test_an_ip_adapter_on_sdxl(checkpoint, files, tmp_path):
    stock, (adapter,) = adapted(checkpoint, "sdxl", ["plain"])
    path = add_ons.save_ip_adapter(adapter, tmp_path / "xl.safetensors")
    with pytest.raises(sdgraph.InputError, match="--image_encoder"):
        oracle.load_ours(checkpoint, "sdxl", ip_adapter=path)
    pipe = oracle.load_ours(
        checkpoint, "sdxl", ip_adapter=path, image_encoder=files / "image_encoder/model.safetensors"
    )
    assert_same_pictures(draw_ours(pipe, ip_image=HINT, **XL), draw(stock, ip_adapter_image=HINT))


def with_add_ons(checkpoint, files, controlnet="canny", **options):
    return oracle.load_ours(checkpoint, controlnet=files / controlnet, ip_adapter=files / "plain.bin", **options)


def request_for(prompt, hint, scale):
    images = {"control_image": hint, "control_scale": scale, "ip_image": hint, "ip_scale": scale, "ip_end": 0.5}
    return images | {"prompt": prompt, "prompt_syntax": "a1111", "guidance_rescale": scale, "steps": 2}


REQUESTS = [request_for("a BREAK b BREAK c", HINT, 1.0), request_for("d BREAK e BREAK f", OTHER, 0.4)]
STAGES = ["control_hint", "image_encoder", "text_encoder", "unet_step", "vae_decode"]


@pytest.mark.slow
def test_a_new_strength_picture_or_prompt_captures_nothing(checkpoint, files):
    live, eager = (with_add_ons(checkpoint, files, use_graph=use_graph) for use_graph in (True, False))
    for options in REQUESTS:
        assert_same_pictures(draw_ours(live, **options), draw_ours(eager, **options))
    assert oracle.captures(live) == STAGES


@pytest.mark.simulated
def test_on_a_card_in_half_precision(checkpoint, files, monkeypatch):
    doubles.simulate("hpu", monkeypatch)
    load = functools.partial(with_add_ons, checkpoint, files, device="hpu", precision="auto")
    live, eager, other_network = load(use_graph=True), load(), load("depth.safetensors")
    mean, most = 3, 25  # levels; the graphs round in other places than eager mode, which comes to 1.7 and 13
    for options in REQUESTS:
        assert_same_pictures(ours := draw_ours(live, **options), draw_ours(eager, **options), mean, most)
    for wrong in (draw_ours(other_network, **options), draw_ours(eager, **options | {"control_scale": 0})):
        assert reference.levels_apart(ours[0], wrong[0]).mean() > 2 * mean
    assert oracle.captures(live, "hpu") == STAGES and live._model.unet.dtype == torch.bfloat16


def test_loading_a_controlnet_keeps_the_plain_steps_graph_and_shares_its_packed_weights(checkpoint, files):
    pipe = oracle.load_ours(checkpoint, use_graph=True, strict=True)
    plain, packed = draw_ours(pipe), pipe.runner.report()["packed_bytes"]
    assert pipe._switch_model(replace(pipe._options, controlnets=(str(files / "canny"),)))
    assert draw_ours(pipe, control_image=HINT)[0].tobytes() != plain[0].tobytes()
    assert draw_ours(pipe)[0].tobytes() == plain[0].tobytes()
    report = pipe.runner.report()
    reference.assert_ran_on(report, "fx")
    assert [stage["captures"] for stage in report["stages"] if stage["stage"] == "unet_step"] == [1, 1]
    assert packed < report["packed_bytes"] < 1.6 * packed


def test_wrong_files_are_named(checkpoint, files, stock, tmp_path):
    xl = oracle.pipeline("sdxl", checkpoint("sdxl")).unet
    torch.save(add_ons.original_layout(add_ons.controlnet(xl), "sdxl"), tmp_path / "xl.pth")
    add_ons.save_ip_adapter(add_ons.ip_adapter(xl, "plain"), tmp_path / "xl.bin")
    union = add_ons.controlnet(stock.unet).state_dict() | {"task_embedding": torch.ones(1)}
    save_file(union, tmp_path / "union.safetensors")
    for options, message in [
        ({"controlnet": tmp_path / "xl.pth"}, "is a ControlNet for SDXL, and the model is SD 1.x"),
        ({"controlnet": tmp_path / "union.safetensors"}, "is missing 2 weight.*task_embedding"),
        ({"controlnet": checkpoint("sd1")}, "not a ControlNet, but a checkpoint"),
        ({"controlnet": files / "plain.bin"}, "not a ControlNet, but an IP-Adapter"),
        ({"ip_adapter": files / "depth.safetensors"}, "not an IP-Adapter, but a ControlNet"),
        ({"ip_adapter": tmp_path / "xl.bin"}, "is an IP-Adapter for a model whose prompts are 192 wide"),
        ({"ip_adapter": files / "plain.bin", "image_encoder": files / "canny"}, "not an image encoder"),
    ]:
        with pytest.raises(sdgraph.InputError, match=message):
            oracle.load_ours(checkpoint, **options)


def test_bad_requests(checkpoint, files):
    pipe = oracle.load_ours(checkpoint, controlnet=files / "canny")
    for options, message in [
        ({"control_image": [HINT, HINT]}, "one --control_image for each --controlnet"),
        ({"ip_image": HINT}, "one --ip_image for each --ip_adapter"),
        ({"control_scale": 0.5}, "--control_scale needs --control_image"),
        ({"control_image": HINT, "control_scale": [1, 1]}, "once, or once for each"),
        ({"control_image": HINT, "control_start": 0.6, "control_end": 0.4}, "less than"),
        ({"control_image": HINT, "control_scale": "much"}, "must be a number"),
    ]:
        with pytest.raises(sdgraph.InputError, match=message):
            pipe(**options)
