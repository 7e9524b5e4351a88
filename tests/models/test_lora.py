"""LoRAs and checkpoint swaps under live graphs."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph.models import keymap
from tests import oracle, reference, seeded_weights


def load(checkpoint, name="sd1", **options):
    return sdgraph.load(
        checkpoint(name), reference.config(name), device="cpu", precision="full", strict=True, **options
    )


@pytest.fixture(scope="module")
def live(checkpoint):
    return load(checkpoint)


@pytest.fixture(scope="module")
def lora(checkpoint, tmp_path_factory):
    stock = oracle.pipeline("sd1", checkpoint("sd1"))
    return oracle.write_lora(stock, tmp_path_factory.mktemp("lora") / "style.safetensors", alpha=2)


def assert_captured_once(pipe):
    reference.assert_ran_on(pipe.runner.report(), "fx")
    assert [stage["captures"] for stage in pipe.runner.report()["stages"]] == [1, 1, 1]


@pytest.mark.parametrize(
    "name, style",
    [
        ("sd1", "kohya"),
        ("sd2-v", "peft"),
        *(pytest.param("sdxl", s, marks=pytest.mark.slow) for s in ("kohya", "peft")),
    ],
)
def test_two_loras_match_diffusers(checkpoint, tmp_path, name, style):
    stock = oracle.pipeline(name, checkpoint(name))
    files = [oracle.write_lora(stock, tmp_path / f"{i}.safetensors", i, 2 + 3 * i, 4, style) for i in range(2)]
    if style == "kohya":  # diffusers drops kohya's text keys under transformers 5; the next test covers those
        for file in files:
            save_file({key: value.clone() for key, value in load_file(file).items() if "lora_unet" in key}, file)
    plain = oracle.draw(stock, steps=10 if name == "sdxl" else 4)
    for number, file in enumerate(files):
        stock.load_lora_weights(load_file(file), adapter_name=f"a{number}")
    stock.set_adapters(["a0", "a1"], [0.8, -0.5])
    pipe, steps = load(checkpoint, name, use_graph=False), 10 if name == "sdxl" else 4
    assert pipe.set_loras([(files[0], 0.8), (files[1], -0.5)]) == []
    if name == "sdxl":  # diffusers' trailing grid starts at sigma, the original at sqrt(1 + sigma^2)
        stock.scheduler.__class__ = type("S", (type(stock.scheduler),), {"init_noise_sigma": (1 + 14.614641**2) ** 0.5})
    pictures = oracle.draw_ours(pipe, steps=steps)
    reference.assert_same_pictures(pictures, oracle.draw(stock, steps=steps))
    assert reference.levels_apart(pictures[0], plain[0]).mean() > 2


@pytest.mark.parametrize("name", ["sd1", "sdxl"])
def test_kohya_and_peft_keys_for_the_same_lora_give_the_same_weights(checkpoint, tmp_path, name):
    stock, merged = oracle.pipeline(name, checkpoint(name)), []
    for style, strength in (("kohya", 0.5), ("peft", 1.0), ("peft", 0.0)):
        file = oracle.write_lora(stock, tmp_path / f"{style}.safetensors", rank=3, alpha=6, style=style)
        model = load(checkpoint, name, use_graph=False, loras=[(file, strength)])._model
        merged.append(
            [torch.cat([p.flatten() for p in part.parameters()]) for part in (model.unet, *model.text_encoders)]
        )
    assert all(map(torch.equal, merged[0], merged[1])) and not any(map(torch.equal, merged[0], merged[2]))


def test_live_graphs_follow_loras_and_removal_is_exact(checkpoint, live, lora):
    first = oracle.draw_ours(live)
    for strength in (1.0, 0.3):
        live.set_loras([(lora, strength)])
        eager = load(checkpoint, use_graph=False, loras=[(lora, strength)])
        reference.assert_same_pictures(oracle.draw_ours(live), oracle.draw_ours(eager))
    live.set_loras([])
    reference.assert_same_pictures(oracle.draw_ours(live), first, 0, 0)
    assert_captured_once(live)


def test_another_checkpoint_goes_under_the_same_graphs(checkpoint, live, lora, tmp_path):
    first, other = oracle.draw_ours(live), tmp_path / "other.safetensors"
    save_file(seeded_weights.state_dict(reference.FOLDER / "sd1" / "manifest.tsv", 99), other)
    live.set_loras([lora])
    live.load_weights(other)
    eager = sdgraph.load(other, reference.config("sd1"), device="cpu", use_graph=False, loras=[lora])
    reference.assert_same_pictures(oracle.draw_ours(live), oracle.draw_ours(eager))
    with pytest.raises(sdgraph.InputError, match="another architecture"):
        live.load_weights(checkpoint("sd2-v"), reference.config("sd2-v"))
    live.load_weights(checkpoint("sd1"))
    live.set_loras([])
    reference.assert_same_pictures(oracle.draw_ours(live), first, 0, 0)
    assert_captured_once(live)


def test_a_prompt_tag_applies_to_its_picture_alone(checkpoint, lora):
    pipe = load(checkpoint, use_graph=False, lora_dir=lora.parent)
    tagged, plain = oracle.draw_ours(pipe, ["a fox <lora:style:0.6>", "a fox"])
    reference.assert_same_pictures([plain], oracle.draw_ours(pipe, "a fox", seed=43))
    pipe.set_loras([(lora, 0.6)])
    reference.assert_same_pictures([tagged], oracle.draw_ours(pipe, "a fox"))
    with pytest.raises(sdgraph.InputError, match="no LoRA named"):
        pipe(f"<lora:../{lora.parent.name}/style>", prompt_syntax="a1111")


PATH = "down_blocks.0.attentions.0.transformer_blocks.0.attn1.to_q"


def change_from(pipe, tensors, path, **metadata):
    weight = pipe._model.unet.get_parameter(f"{PATH}.weight")
    pipe.set_loras([])
    before = weight.clone()
    save_file(tensors, path, metadata)
    unused = pipe.set_loras([path])
    return float((weight - before).mean()), unused


def test_key_styles_alphas_and_unknown_keys(checkpoint, tmp_path):
    pipe = load(checkpoint, use_graph=False)
    original = keymap.unet_key(f"{PATH}.weight", pipe._model.spec.unet).removesuffix(".weight").replace(".", "_")
    width = pipe._model.spec.unet.widths[0]

    def pair(down, up):
        return {down: torch.ones(2, width), up: torch.ones(width, 2)}

    older = PATH.replace("to_q", "processor.to_q_lora")
    styles = [
        pair(f"lora_unet_{original}.lora_down.weight", f"lora_unet_{original}.lora_up.weight"),
        pair(f"unet.{older}.down.weight", f"unet.{older}.up.weight"),
        pair(f"unet.{PATH}.lora.down.weight", f"unet.{PATH}.lora.up.weight"),
        pair(f"base_model.model.{PATH}.lora_A.default.weight", f"base_model.model.{PATH}.lora_B.default.weight"),
    ]
    for number, tensors in enumerate(styles):
        assert change_from(pipe, tensors, tmp_path / str(number)) == (pytest.approx(2), [])
    settings = json.dumps({"unet.lora_alpha": 6})
    assert change_from(pipe, styles[2], tmp_path / "alpha", lora_adapter_metadata=settings)[0] == pytest.approx(6)
    strays = pair("lora_unet_nowhere.lora_down.weight", "lora_unet_conv_in.hada_w1_a")
    pipe.set_loras([])
    before = pipe._model.unet.get_parameter(f"{PATH}.weight").clone()
    with pytest.raises(sdgraph.InputError, match=f"2 key.*{', '.join(sorted(strays))}"):
        change_from(pipe, styles[0] | strays, tmp_path / "strays")
    assert torch.equal(pipe._model.unet.get_parameter(f"{PATH}.weight"), before)


def test_differences_and_the_text_projection_give_the_merged_checkpoint(checkpoint, tmp_path):
    state, generator = reference.state_dict("sdxl"), torch.Generator().manual_seed(0)
    unet, text = "model.diffusion_model.", "conditioner.embedders.1.model."
    lora = {}
    for key, name in {
        f"{unet}out.0.weight": "lora_unet_out_0.w_norm",
        f"{unet}out.0.bias": "lora_unet_out_0.b_norm",
        f"{unet}out.2.weight": "lora_unet_conv_out.diff",
        f"{unet}time_embed.0.bias": "diffusion_model.time_embed.0.diff_b",
        f"{text}positional_embedding": "lora_te2_text_model_embeddings_position_embedding.diff",
    }.items():
        lora[name] = torch.randn(state[key].shape, generator=generator)
        state[key] = state[key] + lora[name] / 2
    inputs, outputs = state[f"{text}text_projection"].shape
    down, up = torch.randn(2, inputs, generator=generator), torch.randn(outputs, 2, generator=generator)
    lora |= {"lora_te2_text_projection.lora_down.weight": down, "lora_te2_text_projection.lora_up.weight": up}
    state[f"{text}text_projection"] = state[f"{text}text_projection"] + (up @ down).T / 2
    save_file(lora, tmp_path / "lora")
    save_file(state, tmp_path / "merged")
    ours = load(checkpoint, "sdxl", use_graph=False, loras=[(tmp_path / "lora", 0.5)])
    merged = load(lambda _: tmp_path / "merged", "sdxl", use_graph=False)
    for networks in zip(ours._model.networks(), merged._model.networks(), strict=True):
        torch.testing.assert_close(*(network.state_dict() for network in networks))


def test_a_lora_on_conv_in_changes_only_the_latents_channels_of_an_inpainting_model(tmp_path):
    state, key = reference.state_dict("sd1"), "model.diffusion_model.input_blocks.0.0.weight"
    state[key] = first = torch.cat([state[key], torch.ones(len(state[key]), 5, 3, 3)], 1)
    save_file(state, tmp_path / "inpainting")
    down, up = torch.ones(2, 4, 3, 3), torch.ones(len(first), 2, 1, 1)
    save_file({"lora_unet_conv_in.lora_down.weight": down, "lora_unet_conv_in.lora_up.weight": up}, tmp_path / "lora")
    pipe = sdgraph.load(tmp_path / "inpainting", device="cpu", use_graph=False, loras=[tmp_path / "lora"])
    assert torch.equal(pipe._model.unet.conv_in.weight, torch.cat([first[:, :4] + 2, first[:, 4:]], 1))


def test_a_lora_for_another_model_changes_nothing(checkpoint, lora):
    pipe = load(checkpoint, "sd2-v", use_graph=False)
    before = [p.clone() for p in pipe._model.unet.parameters()]
    with pytest.raises(sdgraph.InputError, match="for another model"):
        pipe.set_loras([lora])
    with pytest.raises(sdgraph.InputError, match="not a LoRA, but a checkpoint"):
        pipe.set_loras([checkpoint("sd1")])
    assert all(map(torch.equal, before, pipe._model.unet.parameters()))
