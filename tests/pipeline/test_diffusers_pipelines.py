"""SD3, FLUX and Qwen-Image folders, against the same pipelines called directly."""

import functools
import json
import shutil

import diffusers
import peft
import pytest
import tokenizers
import torch
import transformers
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph.api.options import ModelOptions
from sdgraph.bench.comparison import compare
from sdgraph.bench.measure import Workload
from sdgraph.host.memory_plan import MemoryPlan
from tests import oracle, reference
from tests.census import large
from tests.census import transformers as builders
from tests.reference import assert_same_pictures
from tests.running import Run

SIZE = {"height": 32, "width": 32}


def qwen_image():
    """The census gives it a tokenizer of another class, which a saved folder can't have."""
    pipe, _ = large.qwen_image()
    rope = {"rope_type": "default", "mrope_section": [1, 1, 2], "rope_theta": 1e4}
    heads = {"num_attention_heads": 2, "num_key_value_heads": 2, "rope_parameters": rope}
    text = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "vocab_size": 300, **heads}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 16}
    config = transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    letters = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    tokenizer = transformers.Qwen2Tokenizer({letter: number for number, letter in enumerate(letters)}, [])
    pipe.register_modules(text_encoder=transformers.Qwen2_5_VLForConditionalGeneration(config), tokenizer=tokenizer)
    return pipe, {}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    @functools.cache
    def saved(name):
        torch.manual_seed(0)
        pipe, _ = {"sd3": builders.sd3, "flux": builders.flux, "qwen": qwen_image, "video": builders.ltx}[name]()
        pipe.save_pretrained(path := tmp_path_factory.mktemp("stock") / name)
        return path

    return saved


def stock_of(path):
    pipe = diffusers.DiffusionPipeline.from_pretrained(path)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def draw(stock, prompt="a fox", seed=42, **options):
    return stock(prompt, generator=torch.Generator().manual_seed(seed), num_inference_steps=3, **SIZE | options).images


def load(path, **options):
    return sdgraph.load(path, **{"device": "cpu", "precision": "full", "strict": True} | options)


@pytest.mark.parametrize(
    "name, ours, theirs",
    [
        ("sd3", {"scale": 3, "negative_prompt": "dull"}, {"guidance_scale": 3, "negative_prompt": "dull"}),
        ("flux", {"schedule": [1, 0.6, 0.1]}, {"sigmas": [1, 0.6, 0.1]}),
        ("qwen", {"scale": 3, "negative_prompt": "a hen"}, {"true_cfg_scale": 3, "negative_prompt": "a hen"}),
    ],
)
@pytest.mark.slow
def test_the_same_pictures_on_graphs(folder, name, ours, theirs):
    stock, pipe, seen = stock_of(folder(name)), load(folder(name)), []
    pictures = pipe("a fox", steps=3, progress=lambda *step: seen.append(step), **SIZE, **ours)
    assert_same_pictures(pictures, draw(stock, **theirs))
    assert seen == [(0, 3), (1, 3), (2, 3), (3, 3)]
    assert f"Model: {name}" in pictures[0].info["parameters"]
    before = [stage["captures"] for stage in pipe.runner.report()["stages"]]
    assert_same_pictures(pipe("a cat", steps=3, seed=7, **SIZE, **ours), draw(stock, "a cat", 7, **theirs))
    report = pipe.runner.report()
    assert [stage["captures"] for stage in report["stages"]] == before and not report["fallbacks"]
    assert {"transformer", "vae_decode"} <= {stage["stage"] for stage in report["stages"] if stage["replays"]}


def test_a_picture_depends_on_its_seed_alone_and_syntax_is_not_drawn(folder):
    pipe, stock = load(folder("sd3"), use_graph=False), stock_of(folder("sd3"))
    pictures = pipe(["a fox", "a (cat:1)#x"], steps=3, prompt_syntax="a1111", **SIZE)
    assert_same_pictures(pictures, draw(stock) + draw(stock, "a cat", 43))


def test_markup_is_refused_and_prose_is_passed_on(folder):
    pipe, stock = load(folder("sd3"), use_graph=False), stock_of(folder("sd3"))
    for options, message in [
        ({"prompt": "a (cat:1.2)"}, "weights"),
        ({"prompt": "a cat", "negative_prompt": "((dull))"}, "weights"),
        ({"prompt": "a (cat)", "prompt_syntax": "a1111"}, "weights"),
        ({"prompt": "a [cat:fox:0.5]"}, "edits"),
        ({"prompt": "a cat AND snow:0.5"}, "AND"),
        ({"prompt": "a BREAK b", "prompt_syntax": "a1111"}, "BREAK"),
    ]:
        with pytest.raises(sdgraph.InputError, match=f"can't follow {message}"):
            pipe(**options, **SIZE)
    for prompt, syntax in (("(a) AND #b", "auto"), ("(a:1.2)", "plain")):
        assert_same_pictures(pipe(prompt, steps=3, prompt_syntax=syntax, **SIZE), draw(stock, prompt))


@pytest.mark.parametrize("name, usual, longer, too_long", [("sd3", 256, 320, 600), ("qwen", 512, 576, 1100)])
def test_a_long_prompt_is_read_whole_or_refused(folder, name, usual, longer, too_long):
    pipe, stock = load(folder(name), use_graph=False), stock_of(folder(name))
    prompt = "x" * usual + " a red fox"  # each letter is a token
    short, long = pipe(["a fox", prompt], steps=3, **SIZE)
    assert_same_pictures([short, long], draw(stock) + draw(stock, prompt, 43, max_sequence_length=longer), 0, 0)
    cut = pipe(prompt, steps=3, seed=43, prompt_syntax="plain", **SIZE)
    assert_same_pictures(cut, draw(stock, prompt, 43), 0, 0)
    assert cut[0].tobytes() != long.tobytes()
    with pytest.raises(sdgraph.InputError, match="longer than diffusers'"):
        pipe("x" * too_long, steps=3, **SIZE)


def test_a_prompt_that_only_clip_would_read_is_not_cut(folder, tmp_path):
    stock = stock_of(folder("sd3"))
    stock.register_modules(text_encoder_3=None, tokenizer_3=None)
    stock.save_pretrained(tmp_path)
    with pytest.raises(sdgraph.InputError, match="longer than diffusers'"):
        load(tmp_path, use_graph=False)("x" * 100, steps=3, **SIZE)


def test_a_tiled_vae_is_recorded(folder):
    pipe, stock = load(folder("flux"), use_graph=False), stock_of(folder("flux"))
    size = {"height": 32, "width": 2 * stock.vae.tile_sample_min_size}
    whole = draw(stock, **size)
    stock.vae.enable_tiling()
    asked, after = pipe("a fox", steps=3, tiled_vae=True, **size), pipe("a fox", steps=3, **size)
    pipe._follow(MemoryPlan(tiles_vae=True))
    rescued = pipe("a fox", steps=3, **size)
    assert_same_pictures(asked + after + rescued, draw(stock, **size) + whole + draw(stock, **size))
    assert ["Tiled VAE" in one.info["parameters"] for one in asked + after + rescued] == [True, False, True]
    assert asked[0].tobytes() != after[0].tobytes()


def merge_kohya(name, *layers):
    """Add a LoRA to these layers, whose rows are one fused projection's, and return its keys."""
    down, up = torch.randn(2, layers[0].in_features) / 2, torch.randn(sum(layer.out_features for layer in layers), 2)
    for layer, change in zip(layers, (up @ down / 2).chunk(len(layers)), strict=True):
        layer.weight.data += change
    return {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up, f"{name}.alpha": torch.tensor(1.0)}


def test_a_kohya_lora_is_applied_to_t5_too(folder, tmp_path):
    pipe, stock = load(folder("flux"), use_graph=False), stock_of(folder("flux"))
    torch.manual_seed(0)
    plain, attention = draw(stock), stock.transformer.transformer_blocks[0].attn
    lora = merge_kohya("lora_unet_double_blocks_0_img_attn_qkv", attention.to_q, attention.to_k, attention.to_v)
    clip = getattr(stock.text_encoder, "text_model", stock.text_encoder)
    lora |= merge_kohya("lora_te1_text_model_encoder_layers_0_mlp_fc1", clip.encoder.layers[0].mlp.fc1)
    without_t5 = draw(stock)
    for name, layer in stock.text_encoder_2.named_modules():
        if isinstance(layer, torch.nn.Linear):
            lora |= merge_kohya(f"lora_te3_{name.replace('.', '_')}", layer)
    save_file(lora, tmp_path / "style.safetensors")
    assert pipe.set_loras([tmp_path / "style.safetensors"]) == []
    assert_same_pictures(pipe("a fox", steps=3, **SIZE), wanted := draw(stock))
    assert reference.levels_apart(wanted[0], without_t5[0]).max() > 1
    pipe.set_loras([])
    assert_same_pictures(pipe("a fox", steps=3, **SIZE), plain, 0, 0)


def test_a_lokr_on_a_fused_projection(folder, tmp_path):
    pipe, stock = load(folder("sd3"), use_graph=False), stock_of(folder("sd3"))
    torch.manual_seed(0)
    plain, attention = draw(stock), stock.transformer.transformer_blocks[0].attn
    first, second = torch.randn(4, 4), torch.randn(12, 4)
    for layer, change in zip(
        (attention.to_q, attention.to_k, attention.to_v), torch.kron(first, second).chunk(3), strict=True
    ):
        layer.weight.data += change / 2
    name = "transformer.transformer_blocks.0.attn.to_qkv"
    save_file({f"{name}.lokr_w1": first, f"{name}.lokr_w2": second}, tmp_path / "lokr.safetensors")
    pipe.set_loras([(tmp_path / "lokr.safetensors", 0.5)])
    assert_same_pictures(pipe("a fox", steps=3, **SIZE), wanted := draw(stock))
    assert reference.levels_apart(wanted[0], plain[0]).max() > 1


KOHYA, PEFT = "lora_unet_double_blocks_0_img_attn_proj", "transformer.transformer_blocks.0.attn.to_q"


def factors(name, down="lora_down", up="lora_up", width=16):
    return {f"{name}.{down}.weight": torch.randn(2, width), f"{name}.{up}.weight": torch.randn(width, 2)}


@pytest.mark.parametrize(
    "known, strays",
    [
        (factors(KOHYA), {f"{KOHYA}.dora_scale": torch.ones(16, 1)}),
        (factors(KOHYA), {f"{KOHYA}.diff_b": torch.ones(16)}),
        (factors(KOHYA), factors("lora_te2_nowhere")),
        (factors(KOHYA), factors("lora_unet_double_blocks_7_img_attn_proj")),
        (factors(KOHYA), factors("elsewhere")),
        (factors(PEFT), {f"{PEFT}.alpha": torch.tensor(1.0)}),
        (factors(PEFT, "lora_A", "lora_B"), factors("transformer.nowhere", "lora_A", "lora_B")),
        (factors(PEFT, "lora_A", "lora_B"), factors("vae.decoder", "lora_A", "lora_B")),
        (factors(PEFT, "lora_A", "lora_B"), {"transformer.x_embedder.lora_A.weight": torch.ones(2, 16)}),
        ({f"{PEFT}.lokr_w{n}": torch.ones(4, 4) for n in (1, 2)}, {"transformer.nowhere.lokr_w1": torch.ones(4, 4)}),
    ],
)
def test_a_lora_with_keys_that_would_be_left_out_is_refused(folder, tmp_path, known, strays):
    pipe = load(folder("flux"), use_graph=False)
    save_file(known, tmp_path / "known.safetensors")
    save_file(known | strays, tmp_path / "more.safetensors")
    pipe.set_loras([tmp_path / "known.safetensors"])
    before = pipe("a fox", steps=1, **SIZE)
    with pytest.raises(sdgraph.InputError, match=min(strays)):
        pipe.set_loras([tmp_path / "more.safetensors"])
    assert_same_pictures(pipe("a fox", steps=1, **SIZE), before, 0, 0)


@pytest.mark.parametrize("precision", ["full", "bf16", "fp16"])
def test_a_whole_lora_is_accepted_in_any_type(folder, tmp_path, precision):
    torch.manual_seed(0)
    alpha, text = {f"{KOHYA}.alpha": torch.tensor(0.7)}, "lora_te1_text_model_encoder_layers_0_self_attn_out_proj"
    peft_keys, qwens = factors(PEFT, "lora_A", "lora_B"), "lora_unet_transformer_blocks_0_attn_to_q"
    for name, lora in [
        ("flux", factors(KOHYA) | alpha | factors(text)),
        (
            "sd3",
            peft_keys | factors("text_encoder_2.text_model.encoder.layers.0.self_attn.out_proj", "lora_A", "lora_B"),
        ),
        ("qwen", factors(qwens, width=64) | {f"{qwens}.alpha": torch.tensor(0.7)}),
    ]:
        pipe = load(folder(name), use_graph=False, precision=precision)
        for dtype in (torch.float32, torch.float16, torch.bfloat16):
            save_file(
                {key: value.to(dtype) for key, value in lora.items()}, path := tmp_path / f"{name}{dtype}.safetensors"
            )
            assert pipe.set_loras([path]) == []
            assert len(pipe._pipeline.get_list_adapters()["transformer"]) == 1


def write_lora(path, file):
    stock, config = stock_of(path), peft.LoraConfig(r=2, target_modules=["to_q", "to_v"], init_lora_weights=False)
    stock.transformer.add_adapter(config)
    layers = {key: 4 * value for key, value in peft.get_peft_model_state_dict(stock.transformer).items()}
    stock.save_lora_weights(file.parent, layers, weight_name=file.name)
    return file


@pytest.mark.slow
def test_loras(folder, tmp_path):
    lora, stock = write_lora(folder("flux"), tmp_path / "style.safetensors"), stock_of(folder("flux"))
    plain, pipe = draw(stock), load(folder("flux"), loras=[(lora, 0.5)], lora_dir=tmp_path)
    stock.load_lora_weights(lora, adapter_name="style")
    for strength in (0.5, 1.0):
        pipe.set_loras([(lora, strength)])
        stock.set_adapters("style", strength)
        assert_same_pictures(pipe("a fox", steps=3, **SIZE), wanted := draw(stock))
    assert reference.levels_apart(wanted[0], plain[0]).mean() > 1
    assert oracle.captures(pipe).count("transformer") == 1
    save_file({key: torch.ones(2, 5) for key in load_file(lora)}, tmp_path / "other.safetensors")
    with pytest.raises(sdgraph.InputError, match="other.safetensors"):
        pipe.set_loras([tmp_path / "other.safetensors"])
    assert_same_pictures(pipe("a fox", steps=3, **SIZE), wanted)
    pipe.set_loras([])
    assert_same_pictures(pipe(["a fox<lora:style>"], steps=3, **SIZE), wanted)
    assert_same_pictures(pipe("a fox", steps=3, **SIZE), plain)


def test_what_a_pipeline_lacks_is_refused_by_name(folder):
    pipe = load(folder("flux"), use_graph=False)
    for options, message in [
        ({"negative_prompt": "dull"}, "FluxPipeline.* has no --negative_prompt"),
        ({"sampler": "ddim"}, "has no --sampler ddim"),
        ({"schedule": "ays"}, "has no --schedule ays"),
        ({"hires_scale": 2}, "has no --hires_scale"),
        ({"fast": True}, "has no --fast"),
        ({"seed_mode": "stream"}, "has no --seed_mode stream"),
        ({"height": 34}, "multiple of 4"),
    ]:
        with pytest.raises(sdgraph.InputError, match=message):
            pipe("a fox", **SIZE | options)
    with pytest.raises(sdgraph.InputError, match="has no --clip_skip"):
        load(folder("flux"), clip_skip=2)
    with pytest.raises(sdgraph.InputError, match="not a text-to-image pipeline"):
        load(folder("video"))


@pytest.mark.parametrize(
    "file, change, module",
    [
        ("model_index.json", {"_class_name": ["own", "Pipeline"]}, "own.py"),
        ("model_index.json", {"transformer": ["own", "Model"]}, "transformer/own.py"),
        ("model_index.json", {}, "scheduler/diffusers.py"),
        ("model_index.json", {"scheduler": ["this", "s"]}, "unused.py"),
        ("text_encoder/config.json", {"auto_map": {"AutoModel": "own.Model"}}, "text_encoder/own.py"),
    ],
)
def test_custom_code_is_refused(folder, tmp_path, file, change, module):
    copy = shutil.copytree(folder("flux"), tmp_path / "copy")
    (copy / file).write_text(json.dumps(json.loads((copy / file).read_text()) | change))
    (copy / module).write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(sdgraph.InputError, match="needs custom code"):
        load(copy)
    assert not (tmp_path / "ran").exists()


def test_a_missing_weight_is_not_made_up(folder, tmp_path):
    file = shutil.copytree(folder("flux"), tmp_path / "copy") / "text_encoder" / "model.safetensors"
    save_file(
        {key: value.clone() for key, value in load_file(file).items() if "fc1" not in key}, file, {"format": "pt"}
    )
    with pytest.raises(sdgraph.InputError, match="missing 4 weight"):
        load(tmp_path / "copy")


@pytest.mark.slow
def test_an_unfinished_run_is_resumed(folder, tmp_path):
    flags = ["--ckpt", folder("sd3"), "--prompt", "a fox", "--steps", 3, "--H", 32, "--W", 32, "--precision", "full"]
    run = Run(tmp_path / "out", *flags, "--n_samples", 1, "--n_iter", 3, "--use_graph", "--strict")
    run.finish()
    record = next((tmp_path / "out" / ".sdgraph").glob("run-*.json"))
    record.write_text(json.dumps(json.loads(record.read_text()) | {"finished": False}))
    (tmp_path / "out" / "samples" / "00001.png").unlink()
    resumed, stock = Run(tmp_path / "out", "--resume").finish(), stock_of(folder("sd3"))
    assert resumed.report["images"] == 1 and not resumed.report["fallbacks"]
    assert_same_pictures(resumed.pictures, [draw(stock, seed=seed)[0] for seed in (42, 43, 44)])


@pytest.mark.slow
def test_bench(folder):
    options = ModelOptions(str(folder("flux")), device="cpu", backend="fx", strict=True)
    (result,) = compare(options, ["fx"], Workload(32, 32, batch=1, steps=2, repeats=1))
    assert result["stages"]["transformer"]["backend"] == "fx" and result["stages"]["transformer"]["seconds"] > 0
