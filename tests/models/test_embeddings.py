"""Textual inversion, against diffusers."""

import copy

import pytest
import torch
from safetensors.torch import save_file

import sdgraph
from sdgraph.api.prompt_syntax import Vector, weighted_chunks
from tests import oracle, reference
from tests.oracle import draw, draw_ours
from tests.reference import assert_same_pictures

PROMPT = "a fox in inkstyle at night"


def vectors(count, width, seed=0):
    return torch.randn(count, width, generator=torch.Generator().manual_seed(seed))


def teach(stock, values, suffix=""):
    setattr(stock, f"tokenizer{suffix}", tokenizer := copy.deepcopy(getattr(stock, f"tokenizer{suffix}")))
    encoder = getattr(stock, f"text_encoder{suffix}")
    encoder.config.eos_token_id = 49407  # else the end is taken to be the highest token
    stock.load_textual_inversion({"inkstyle": values}, tokenizer=tokenizer, text_encoder=encoder)


FILES = {
    "a1111.pt": lambda v: {"string_to_token": {"*": 265}, "string_to_param": {"*": torch.nn.Parameter(v)}, "name": "x"},
    "first.pt": lambda v: {
        "string_to_token": {"*": torch.tensor(265)},
        "string_to_param": torch.nn.ParameterDict({"*": v}),
    },
    "diffusers.bin": lambda v: {"<ink>": v},
    "kohya.safetensors": lambda v: {"emb_params": v},
}


def test_every_format(checkpoint, tmp_path):
    stock, values = oracle.pipeline("sd1", checkpoint("sd1")), vectors(3, 128)
    plain = draw(stock, PROMPT, negative_prompt="inkstyle")
    teach(stock, values)
    theirs = draw(stock, PROMPT, negative_prompt="inkstyle")
    assert reference.levels_apart(plain[0], theirs[0]).mean() > 1
    pipe = oracle.load_ours(checkpoint, embeddings_dir=tmp_path)
    (tmp_path / "styles").mkdir()
    for name, content in FILES.items():
        path = (tmp_path / "styles" / name).with_stem("InkStyle")
        (save_file if path.suffix == ".safetensors" else torch.save)(content(values), path)
        ours = draw_ours(pipe, PROMPT, negative_prompt="inkstyle")
        assert_same_pictures(ours, theirs)
        assert "Embeddings: InkStyle," in ours[0].info["parameters"]
        path.unlink()


def test_both_of_sdxls_encoders(checkpoint, tmp_path):
    stock, small, large = oracle.pipeline("sdxl", checkpoint("sdxl")), vectors(2, 64), vectors(2, 128)
    teach(stock, small)
    teach(stock, large, "_2")
    save_file({"clip_l": small, "clip_g": large}, tmp_path / "inkstyle.safetensors")
    pipe = oracle.load_ours(checkpoint, "sdxl", embeddings_dir=tmp_path)
    assert_same_pictures(draw_ours(pipe, PROMPT, schedule="trailing"), draw(stock, PROMPT))


@pytest.mark.slow
def test_embeddings_edits_and_alternation_capture_nothing(checkpoint, tmp_path):
    save_file({"emb_params": vectors(3, 128)}, tmp_path / "inkstyle.safetensors")
    live, eager = (oracle.load_ours(checkpoint, use_graph=graphs, embeddings_dir=tmp_path) for graphs in (True, False))
    for prompt in ("a fox", "a (inkstyle:1.3) fox", "a [fox:inkstyle:2] [sea|sky]"):
        assert_same_pictures(*(draw_ours(pipe, prompt, prompt_syntax="a1111") for pipe in (live, eager)))
    assert oracle.captures(live) == ["text_encoder", "unet_step", "vae_decode"]


def test_an_embedding_is_not_split_between_chunks():
    tokens = [5] * 73 + [Vector("ink", number, 3) for number in range(3)]
    assert [len(chunk) for chunk in weighted_chunks("a", lambda text: tokens)] == [73, 3]


def test_a_wrong_file_is_refused_only_where_a_prompt_names_it(checkpoint, tmp_path):
    save_file({"emb_params": vectors(1, 1024)}, tmp_path / "wide.safetensors")
    save_file({"clip_l": vectors(1, 768), "clip_g": vectors(1, 1280)}, tmp_path / "large.safetensors")
    oracle.write_lora(oracle.pipeline("sd1", checkpoint("sd1")), tmp_path / "style.safetensors")
    pipe = oracle.load_ours(checkpoint, embeddings_dir=tmp_path)
    assert "Embeddings" not in draw_ours(pipe, steps=1)[0].info["parameters"]
    for name, message in (("wide", "for SD 2.x, and the model is SD 1.x"), ("large", "for SDXL"), ("style", "a LoRA")):
        with pytest.raises(sdgraph.InputError, match=message):
            draw_ours(pipe, f"a {name} fox")


def test_a_name_that_several_files_share_is_refused_only_where_a_prompt_uses_it(checkpoint, tmp_path):
    for seed, name in enumerate(("a/ink", "b/ink", "a/Oil", "b/oil", "a/chalk")):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        save_file({"emb_params": vectors(1, 128, seed)}, tmp_path / f"{name}.safetensors")
    (tmp_path / "b" / "chalk.safetensors").symlink_to(tmp_path / "a" / "chalk.safetensors")
    pipe = oracle.load_ours(checkpoint, embeddings_dir=tmp_path)
    assert "Embeddings: chalk" in draw_ours(pipe, "a chalk fox", steps=1)[0].info["parameters"]
    with pytest.raises(sdgraph.InputError, match="named 'ink': a/ink.safetensors, b/ink.safetensors"):
        draw_ours(pipe, "an ink fox")
    with pytest.raises(sdgraph.InputError, match="a/Oil.safetensors, b/oil.safetensors"):
        pipe("a fox", negative_prompt="oil")
