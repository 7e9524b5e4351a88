"""LoHa, LoKr, DoRA and Tucker LoCon, against what LyCORIS and PEFT compute with the same weights."""

import copy

import peft
import pytest
import torch
from lycoris.modules.locon import LoConModule
from lycoris.modules.loha import LohaModule
from lycoris.modules.lokr import LokrModule
from safetensors.torch import load_file, save_file

import sdgraph
from tests import oracle, reference

LAYERS = (
    "mid_block.resnets.0.conv1",
    "mid_block.attentions.0.transformer_blocks.0.ff.net.2",
    "up_blocks.1.resnets.0.conv2",
)


@pytest.fixture(scope="module")
def pipe(checkpoint):
    return oracle.load_ours(checkpoint)


def untouched(pipe):
    pipe.set_loras([])
    torch.manual_seed(0)
    return copy.deepcopy(pipe._model.unet)


def randomise(parameters):
    for parameter in parameters:
        parameter.data += 0.2 * torch.randn_like(parameter)


def assert_same_layers(pipe, theirs, before):
    for name in LAYERS:
        layer = pipe._model.unet.get_submodule(name)
        x = torch.randn(2, layer.weight.shape[1], *[5] * (layer.weight.ndim - 2))
        assert reference.error(layer(x), theirs[name](x)) < 2e-4 < 0.01 < reference.error(layer(x), before[name](x))


@pytest.mark.parametrize(
    "kind, options",
    [
        (LoConModule, {"use_tucker": True}),
        (LoConModule, {"weight_decompose": True, "wd_on_out": True}),
        (LoConModule, {"weight_decompose": True, "wd_on_out": False}),
        (LohaModule, {}),
        (LohaModule, {"use_tucker": True}),
        (LohaModule, {"weight_decompose": True}),
        (LokrModule, {}),
        (LokrModule, {"use_tucker": True}),
        (LokrModule, {"decompose_both": True}),
        (LokrModule, {"full_matrix": True, "factor": 4}),
    ],
)
@torch.no_grad()
def test_lycoris(pipe, tmp_path, kind, options):
    unet, tensors, theirs = untouched(pipe), {}, {}
    before = dict(copy.deepcopy(unet).named_modules())
    strength = 1.0 if "weight_decompose" in options else 0.7  # for a DoRA, LyCORIS's own isn't A1111's
    for name in LAYERS:
        key = f"lora_unet_{name.replace('.', '_')}"
        theirs[name] = module = kind(key, unet.get_submodule(name), strength, lora_dim=3, alpha=2, **options).eval()
        randomise(module.parameters())
        tensors |= {f"{key}.{part}": value.contiguous() for part, value in module.state_dict().items()}
    save_file(tensors, tmp_path / "lycoris.safetensors")
    assert pipe.set_loras([(tmp_path / "lycoris.safetensors", strength)]) == []
    assert_same_layers(pipe, theirs, before)
    weight = pipe._model.unet.get_submodule(LAYERS[0]).weight
    halfway = (weight + before[LAYERS[0]].weight) / 2
    pipe.set_loras([(tmp_path / "lycoris.safetensors", strength / 2)])
    assert reference.error(weight, halfway) < 2e-4


@pytest.mark.parametrize(
    "config",
    [
        peft.LoraConfig(r=3, lora_alpha=5, use_dora=True, target_modules=list(LAYERS)),
        peft.LoHaConfig(r=3, alpha=5, use_effective_conv2d=True, target_modules=list(LAYERS)),
        peft.LoKrConfig(r=3, alpha=5, target_modules=list(LAYERS)),
    ],
    ids=["dora", "loha", "lokr"],
)
@torch.no_grad()
def test_peft(pipe, tmp_path, config):
    before, model = dict(untouched(pipe).named_modules()), peft.get_peft_model(untouched(pipe), config).eval()
    randomise(parameter for parameter in model.parameters() if parameter.requires_grad)
    model.save_pretrained(tmp_path)
    assert pipe.set_loras([tmp_path / "adapter_model.safetensors"]) == []
    assert_same_layers(pipe, dict(model.base_model.model.named_modules()), before)


def test_a_tags_strengths_and_rank(checkpoint, tmp_path):
    stock = oracle.pipeline("sd1", checkpoint("sd1"))
    whole = load_file(oracle.write_lora(stock, tmp_path / "style.safetensors", rank=3))
    cut = {key: value.clone() for key, value in whole.items()}
    for key, value in cut.items():
        if "lora_up" in key:
            value[:, 2:] = 0
            value *= 0.9 if key.startswith("lora_unet") else 0.5
    save_file(cut, tmp_path / "cut.safetensors")
    pipe = oracle.load_ours(checkpoint, lora_dir=tmp_path)
    tags = ("<lora:style:0.5:0.9:2>", "<lora:cut>")
    reference.assert_same_pictures(*(oracle.draw_ours(pipe, f"a fox {tag}", prompt_syntax="a1111") for tag in tags))


def test_factors_for_another_model_are_refused(pipe, tmp_path):
    tensors = {f"lora_unet_conv_in.lokr_w{number}": torch.ones(3, 3) for number in (1, 2)}
    save_file(tensors, tmp_path / "other.safetensors")
    with pytest.raises(sdgraph.InputError, match="for another model"):
        pipe.set_loras([tmp_path / "other.safetensors"])
