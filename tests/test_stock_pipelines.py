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
from tests import oracle, reference
from tests.census import transformers as builders
from tests.reference import assert_same_pictures
from tests.running import Run

SIZE = {"height": 32, "width": 32}


def qwen_image():
    """The census leaves its text encoder out."""
    pipe, _ = builders.qwen_image()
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
    pictures = pipe(["a fox", "a (cat:1.2)#x"], steps=3, prompt_syntax="a1111", **SIZE)
    assert_same_pictures(pictures, draw(stock) + draw(stock, "a cat", 43))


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
    assert_same_pictures(pipe(["a fox<lora:style>"], steps=3, prompt_syntax="a1111", **SIZE), wanted)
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
