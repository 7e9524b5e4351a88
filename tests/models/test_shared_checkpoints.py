"""Checkpoints as trainers, mergers and converters leave them."""

import diffusers
import pytest
import torch
from safetensors.torch import save_file

import sdgraph
from sdgraph.models.checkpoint import under
from tests import oracle, reference
from tests.models.test_loading import build, manifest, parameters, without
from tests.reference import assert_same_pictures

VAE = "first_stage_model."


def load(weights, folder, config=None, **options):
    save_file({key: value.contiguous() for key, value in weights.items()}, folder / "model.safetensors")
    return sdgraph.load(folder / "model.safetensors", config, device="cpu", use_graph=False, **options)


def renamed(weights, *pairs):
    for old, new in pairs:
        assert any(old in key for key in weights)
        weights = {key.replace(old, new): value for key, value in weights.items()}
    return weights


def vae_attention(*names):
    pairs = zip(("q", "k", "v", "proj_out"), names, strict=True)
    return lambda weights, stock: renamed(weights, *[(f".attn_1.{old}.", f".attn_1.{new}.") for old, new in pairs])


def with_diffusers_vae(weights, stock):
    return without(weights, VAE) | {f"vae.{key}": value for key, value in stock.vae.state_dict().items()}


def with_clips_names(weights, stock):
    own = {f"conditioner.embedders.1.transformer.{key}": v for key, v in stock.text_encoder_2.state_dict().items()}
    return without(weights, "embedders.1.") | own


def with_a_linear_projection(weights, stock):
    key = "conditioner.embedders.1.model.text_projection"
    return without(weights, key) | {f"{key}.weight": weights[key].T}


@pytest.mark.parametrize(
    "respell",
    [
        vae_attention("to_q", "to_k", "to_v", "to_out.0"),
        vae_attention("query", "key", "value", "proj_attn"),
        with_diffusers_vae,
        with_clips_names,
        with_a_linear_projection,
        lambda weights, stock: renamed(weights, (f"{VAE}post_quant", f"{VAE}decoder.post_quant")),
        lambda weights, stock: {f"module.{key}": value for key, value in weights.items()},
    ],
)
def test_other_spellings_give_the_same_weights(checkpoint, respell):
    weights, stock = reference.state_dict("sdxl"), oracle.pipeline("sdxl", checkpoint("sdxl"))
    for spec in ("yaml", None):
        clean, other = (parameters(build(one, "sdxl", spec)) for one in (weights, respell(weights, stock)))
        assert len(clean) == len(other) and all(map(torch.equal, clean, other))


def test_sd2_under_clips_names_is_still_sd2():
    weights = manifest("sd2")
    model = build(weights, "sd2", None)
    named = {"token_embedding": "embeddings.token_embedding", "position_embedding": "embeddings.position_embedding"}
    text = renamed(model.text_encoders[0].state_dict(), ("layers.", "encoder.layers."), *named.items())
    text = {f"cond_stage_model.transformer.text_model.{key}": value for key, value in text.items()}
    assert build(without(weights, "cond_stage_model.") | text, "sd2", None).spec == model.spec


@pytest.mark.parametrize("config", [reference.config("sd1"), None])
def test_without_its_vae(tmp_path, config):
    weights = reference.state_dict("sd1")
    save_file(under(weights, VAE), tmp_path / "vae.safetensors")
    wanted = oracle.draw_ours(load(weights, tmp_path, config), steps=1)
    with pytest.raises(sdgraph.InputError, match="saved without a VAE; pass one with --vae"):
        load(without(weights, VAE), tmp_path, config)
    pipe = load(without(weights, VAE), tmp_path, config, vae=tmp_path / "vae.safetensors")
    assert_same_pictures(oracle.draw_ours(pipe, steps=1), wanted, 0, 0)


@pytest.mark.parametrize(
    "middle, cut", [("UNetMidBlock2D", ("middle_block.1.", "middle_block.2.")), (None, ("middle_block.",))]
)
def test_pruned_unets_as_files_and_folders(checkpoint, tmp_path, middle, cut):
    stock = oracle.pipeline("sdxl", checkpoint("sdxl"))
    depths = {
        "transformer_layers_per_block": [1, [2], [2]],
        "reverse_transformer_layers_per_block": [[1, 3], [2, 1], 1],
    }
    config = {key: value for key, value in stock.unet.config.items() if key[0] != "_"}
    unet = diffusers.UNet2DConditionModel(**config | depths | {"mid_block_type": middle}).eval()
    assert not unet.load_state_dict(stock.unet.state_dict(), strict=False).missing_keys
    stock.unet = unet
    stock.save_pretrained(tmp_path / "folder")
    blocks = (("input_blocks.5", 2), ("output_blocks.0", 1), ("output_blocks.0", 2), ("output_blocks.3", 1))
    weights = without(
        reference.state_dict("sdxl"), *cut, *(f"{block}.1.transformer_blocks.{n}." for block, n in blocks)
    )
    folder, theirs = sdgraph.load(tmp_path / "folder", device="cpu", use_graph=False), oracle.draw(stock)
    for pipe in (load(weights, tmp_path, reference.config("sdxl")), folder):
        assert_same_pictures(oracle.draw_ours(pipe, schedule="trailing"), theirs)
    inferred = build(weights, "sdxl", None).unet.state_dict()
    assert inferred.keys() == unet.state_dict().keys()


def test_an_intact_file_is_never_called_damaged():
    with pytest.raises(sdgraph.InputError, match="intact") as raised:
        build(without(reference.state_dict("sd1"), "input_blocks.1.1."), "sd1")
    assert "download" not in str(raised.value)
