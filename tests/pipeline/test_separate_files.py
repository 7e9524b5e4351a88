"""Models from the files that people download, against diffusers' own pipelines of the same networks."""

import functools
import io
import shutil
from types import SimpleNamespace

import diffusers
import gguf
import numpy as np
import pytest
import scipy.stats
import sentencepiece
import torch
import transformers
from PIL import Image
from safetensors.torch import load_file, save_file

import sdgraph
from sdgraph import InputError
from sdgraph.api.capabilities import capabilities_of
from sdgraph.cli import generation
from sdgraph.cli.main import main
from sdgraph.formats.contents import parts_in
from sdgraph.formats.locate import locate
from sdgraph.formats.lora_folder import LoraUse
from sdgraph.jobs.picture_files import encode
from sdgraph.models.checkpoint import read_weights
from sdgraph.models.diffusers_loras import DiffusersLoras
from sdgraph.models.quantize import quantize_file
from sdgraph.models.separate_files import load_network
from sdgraph.models.vocabularies import tokenizer_for
from sdgraph.quantized.formats import FORMATS
from sdgraph.quantized.tensor import QuantizedWeight
from sdgraph.sampling.schedule import beta_fractions
from tests import downloads, reference
from tests.census import transformers as census
from tests.downloads import gguf_files, parts, videos
from tests.reference import assert_same_pictures
from tests.running import InThisProcess

SIZE = {"height": 32, "width": 32}
PHOTO = Image.open(reference.FOLDER / "sd1" / "init.png").convert("RGB").resize((64, 64))
MASK = Image.fromarray(np.pad(np.full((32, 32), 255, np.uint8), 16))


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return functools.cache(lambda name: downloads.write(name, tmp_path_factory.mktemp("models")))


def load(paths, **options):
    files = {"text_encoder": paths[1], "vae": paths[2], "tokenizer": paths[0].parents[1] / "tokenizer"}
    return sdgraph.load(paths[0], **{"device": "cpu", "use_graph": False} | files | options)


def theirs(stock, kind=None, **keywords):
    if kind:
        stock = kind(**stock.components)
    result = stock(prompt="a fox", generator=torch.Generator().manual_seed(42), **keywords)
    return result.get("images")


def load_from_folder(paths, **options):
    folder = paths[0].parents[1]
    options = {"device": "cpu", "use_graph": False, "tokenizer": folder / "tokenizer"} | options
    return sdgraph.load(paths[0], models_dir=folder, **options)


def run(*arguments):
    with pytest.raises(SystemExit) as stop:
        main(list(map(str, arguments)))
    return stop.value.code


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["z_image", "klein", "flux2", "flux3", "flux3_distilled", "qwen_image", "qwen_image21", "krea2", "sd35"]
)
def test_each_family_with_its_defaults(model, name, monkeypatch):
    downloads.narrow_encoders(monkeypatch)
    (stock, defaults, paths), side = model(name), 64 if name == "qwen_image21" else 32
    pipe = load_from_folder(paths)
    (picture,) = pipe("a fox", steps=3, height=side, width=side)
    assert_same_pictures([picture], theirs(stock, **defaults | {"num_inference_steps": 3}, height=side, width=side))
    assert pipe._info.defaults.steps == defaults.get("num_inference_steps", 16 if "distilled" in name else 50)
    assert paths[1].stem in picture.info["parameters"]
    assert pipe._info.capabilities.edits_input == capabilities_of(locate(str(paths[0]), None)).edits_input


@pytest.mark.slow
@pytest.mark.parametrize("name", ["qwen_edit", "qwen_image21", "flux3_distilled"])
def test_an_editor_takes_several_pictures_and_prompts(model, name, monkeypatch):
    for constant in ("VAE_IMAGE_SIZE", "CONDITION_IMAGE_SIZE"):
        monkeypatch.setattr(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.{constant}", 64 * 64)
    (stock, defaults, paths), pictures = model(name), [PHOTO, PHOTO.rotate(90)]
    side = 256 if name == "qwen_image21" else 64  # its vision tower takes no smaller picture
    keywords = defaults | {"num_inference_steps": 2, "height": side, "width": side, "image": pictures}
    expected = theirs(stock, **keywords, **{"output_resolution": side} if name == "qwen_image21" else {})
    made = load(paths)(["a fox", "a box"], reference=pictures, steps=2, height=side, width=side)
    assert_same_pictures(made[:1], expected)
    assert made[1].tobytes() != made[0].tobytes()


def test_an_editor_says_what_it_lacks(model, tmp_path):
    _, _, paths = model("qwen_edit")
    save_file({k: v for k, v in load_file(paths[1]).items() if "visual" not in k}, blind := tmp_path / "a.safetensors")
    pipe = load(paths, text_encoder=blind)
    with pytest.raises(InputError, match="works from a picture; use img2img"):
        pipe("a fox")
    with pytest.raises(InputError, match="no vision tower"):
        pipe("a fox", init_image=PHOTO)


def test_a_transparent_picture_is_saved_in_every_format():
    picture = Image.new("RGBA", (8, 8), (255, 0, 0, 0))
    picture.info["parameters"] = ""
    corners = [Image.open(io.BytesIO(encode(picture, kind))).getpixel((0, 0)) for kind in ("png", "jpeg")]
    assert corners == [(255, 0, 0, 0), (255, 255, 255)]


@pytest.mark.parametrize("kind", ["gemma3", "mistral"])
def test_a_language_model_from_gguf(model, tmp_path, kind):
    encoder = videos.gemma3(7) if kind == "gemma3" else model("flux2")[0].text_encoder.model
    architecture = gguf.MODEL_ARCH.GEMMA3 if kind == "gemma3" else gguf.MODEL_ARCH.LLAMA
    (part,) = parts_in(gguf_files.write_language_model(tmp_path / "a.gguf", architecture, encoder))
    networks, ids = (load_network(part, {}, torch.float32), encoder.eval()), torch.tensor([[5, 6, 7, 9]])
    assert part.kind == kind
    torch.testing.assert_close(*(network(ids, output_hidden_states=True).hidden_states[6] for network in networks))


def test_an_awq_layer_scales_its_input(model, tmp_path):
    stock, _, paths = model("z_image")
    state, layer, factors = load_file(paths[1]), "model.layers.0.mlp.down_proj", torch.rand(32) + 0.5
    quantized = FORMATS["int8"].quantize(state[f"{layer}.weight"] / factors)
    marker = torch.tensor(list(b'{"format": "int8_tensorwise"}'), dtype=torch.uint8)
    added = {
        "weight": quantized.codes,
        "weight_scale": quantized.scale,
        "comfy_quant": marker,
        "pre_quant_scale": factors,
    }
    save_file(state | {f"{layer}.{key}": value for key, value in added.items()}, path := tmp_path / "a.safetensors")
    ours, x = load_network(parts_in(path)[0], {}, torch.float32).layers[0].mlp.down_proj, torch.randn(4, 32)
    expected = stock.text_encoder.get_submodule(layer)(x)
    assert (ours(x) - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize("name", ["spiece_model", "broken"])
def test_the_vocabulary_in_a_safetensors_file(tmp_path, name):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(["a quick fox", "a lazy box"]), model_writer=(data := io.BytesIO()), vocab_size=17,
        pad_id=0, eos_id=1, unk_id=2, bos_id=-1, minloglevel=2, hard_vocab_limit=False,
    )  # fmt: skip
    stored = torch.tensor(list(data.getvalue()[: 9 if name == "broken" else None]), dtype=torch.uint8)
    state = {key: value.clone() for key, value in parts.t5("UMT5").state_dict().items()}
    save_file(state | {"spiece_model": stored}, path := tmp_path / "a.safetensors")
    if name == "broken":
        with pytest.raises(InputError, match="vocabulary in .* is damaged"):
            tokenizer_for(parts_in(path)[0], None)
    else:
        expected = sentencepiece.SentencePieceProcessor(model_proto=data.getvalue()).encode("a lazy fox")
        assert tokenizer_for(parts_in(path)[0], None)("a lazy fox").input_ids == [*expected, 1]


@pytest.mark.parametrize("format, suffix", [("q4_k", ".gguf"), ("int8_convrot", ".safetensors")])
def test_a_quantised_transformer_on_graphs(model, tmp_path, format, suffix):
    _, _, paths = model("z_image")
    quantize_file(paths[0], small := tmp_path / f"any name{suffix}", format)
    save_file({key: value * 1 for key, value in read_weights(small).items()}, wide := tmp_path / "wide.safetensors")
    companions = {"text_encoder": paths[1], "vae": paths[2], "tokenizer": paths[0].parents[1] / "tokenizer"}
    pipe = sdgraph.load(small, device="cpu", strict=True, **companions)
    expected = sdgraph.load(wide, device="cpu", use_graph=False, **companions)("a fox", steps=2, **SIZE)
    gap = np.abs(np.asarray(pipe("a fox", steps=2, **SIZE)[0], float) - np.asarray(expected[0]))
    assert gap.mean() < (0.5 if "int8" in format else 0.05)  # int8 layers round their inputs too
    assert type(pipe._pipeline.transformer.layers[0].attention.to_q.weight) is QuantizedWeight
    assert all(stage["replays"] + stage["captures"] for stage in pipe.runner.report()["stages"])


def test_one_file_with_everything_and_a_gguf_encoder_with_its_vocabulary(model, tmp_path):
    stock, _, paths = model("z_image")
    expected = load(paths)("a fox <|im_end|>", steps=2, **SIZE)
    prefixes = "model.diffusion_model.", "text_encoders.qwen3_4b.transformer.", "vae."
    whole = {
        prefix + key: value
        for prefix, path in zip(prefixes, paths, strict=True)
        for key, value in load_file(path).items()
    }
    save_file(whole, tmp_path / "all.safetensors")
    encoder = gguf_files.write_qwen3_gguf(tmp_path / "encoder.gguf", stock.text_encoder)
    for options in ({"tokenizer": paths[0].parents[1] / "tokenizer"}, {"text_encoder": encoder}):
        pipe = sdgraph.load(tmp_path / "all.safetensors", device="cpu", use_graph=False, **options)
        assert_same_pictures(pipe("a fox <|im_end|>", steps=2, **SIZE), expected, 0, 0)


def test_large_half_precision_layers_stay_in_their_file(model, tmp_path, monkeypatch):
    monkeypatch.setattr("sdgraph.models.separate_files._FEWEST_MAPPED_VALUES", 1)
    stock, _, paths = model("z_image")
    save_file({key: value.bfloat16() for key, value in load_file(paths[1]).items()}, path := tmp_path / "a.safetensors")
    network, ids = load_network(parts_in(path)[0], {}, torch.float32), torch.tensor([[5, 6, 7]])
    assert {type(weight) for weight in network.parameters() if weight.dim() > 1} == {QuantizedWeight}
    expected = load_network(parts_in(path)[0], {}, torch.bfloat16).float()(ids)[0]
    torch.testing.assert_close(network(ids)[0], expected)


def test_the_command_finds_companions_and_makes_its_picture_again(model, tmp_path, monkeypatch):
    monkeypatch.setattr(generation, "make_workers", lambda options, *args, **kwargs: [InThisProcess(options)])
    stock, defaults, paths = model("z_image")
    shutil.copytree(paths[0].parents[1], models := tmp_path / "models")
    shutil.copy(model("klein")[2][2], models / "vae"), shutil.copy(model("qwen_image")[2][1], models / "text_encoders")
    (models / "vae" / "unfinished.safetensors").write_bytes(paths[2].read_bytes()[:-9])
    files = ["--ckpt", paths[0].name, "--models_dir", models, "--tokenizer", models / "tokenizer"]
    job = ["--prompt", "a fox", "--H", 32, "--W", 32, "--schedule", "beta"]
    assert run("txt2img", *files, *job, "--outdir", tmp_path / "a") == 0
    assert len(list(tmp_path.glob("a/samples/*"))) == 1
    assert (
        run("txt2img", *files, "--from-png", first := tmp_path / "a/samples/00000.png", "--outdir", tmp_path / "b") == 0
    )
    expected = theirs(stock, **defaults, **SIZE, sigmas=list(scipy.stats.beta.ppf(1 - np.arange(8) / 8, 0.6, 0.6)))
    assert_same_pictures([Image.open(first), Image.open(tmp_path / "b/samples/00000.png")], expected * 2)


def test_the_beta_schedule_is_scipys():
    assert np.allclose(beta_fractions(50), scipy.stats.beta.ppf(1 - np.arange(50) / 50, 0.6, 0.6), atol=1e-5)


def test_a_missing_or_wrong_companion_is_named(model, tmp_path):
    (_, _, paths), (_, _, others) = model("z_image"), model("qwen_image")
    shutil.copytree(paths[0].parents[1], models := tmp_path / "models")
    shutil.copy(paths[2], models / "vae" / "sd3_vae.safetensors")
    for options, message in [
        (
            {"text_encoder": None},
            r"Z-Image, and also needs a Qwen3 text encoder of width 32 \(--text_encoder qwen_3_4b",
        ),
        ({"text_encoder": others[1]}, "holds a Qwen2.5-VL text encoder of width 256. Z-Image needs a Qwen3"),
        ({"vae": others[2]}, r"holds a Qwen-Image or Wan VAE.* a VAE with 16 latent channels \(--vae ae"),
        ({"vae": None, "models_dir": models}, "several files hold a VAE .*sd3_vae.* with --vae"),
        ({"tokenizer": tmp_path}, "tokenizer_config.json"),
        ({"config": reference.config("sd1")}, "has no yaml"),
        ({"controlnet": paths[2]}, "has no --controlnet"),
    ]:
        with pytest.raises(InputError, match=message):
            load(paths, **options)
    with pytest.raises(InputError, match="has no --text_encoder"):
        sdgraph.load(text_encoder=paths[1])
    with pytest.raises(InputError, match="a text encoder; pass it to --text_encoder"):
        sdgraph.load(paths[1])


@pytest.mark.parametrize(
    "change, message",
    [
        (lambda state: state | {"control_layers.0.weight": torch.ones(2)}, "adds 1 to .* control_layers"),
        (lambda state: {key: value for key, value in state.items() if "layers.1.ffn" not in key}, "lacks 2"),
        (lambda state: state | {"x_embedder.weight": torch.ones(256, 132)}, r"\[256, 132\], not \[256, 64\]"),
    ],
)
def test_a_variant_is_refused_and_not_loaded_in_part(model, tmp_path, change, message):
    _, _, paths = model("z_image")
    save_file(change(load_file(paths[0])), path := paths[0].with_name("variant.safetensors"))
    with pytest.raises(InputError, match=message):
        load([path, *paths[1:]])
    path.unlink()


def test_img2img_and_inpainting(model):
    stock, defaults, paths = model("z_image")
    pipe, keywords = load(paths), defaults | {"image": PHOTO, "height": 64, "width": 64}
    assert_same_pictures(
        pipe("a fox", init_image=PHOTO, strength=0.5),
        theirs(stock, diffusers.ZImageImg2ImgPipeline, **keywords, strength=0.5),
    )
    (painted,) = theirs(stock, diffusers.ZImageInpaintPipeline, **keywords, mask_image=MASK, strength=1.0)
    assert_same_pictures(pipe("a fox", init_image=PHOTO, mask=MASK), [Image.composite(painted, PHOTO, MASK)])
    with pytest.raises(InputError, match="Z-Image.* has no --reference"):
        pipe("a fox", reference=[PHOTO])
    with pytest.raises(InputError, match="leaves none of 8 steps"):
        pipe("a fox", init_image=PHOTO, strength=0.1)


def test_editing_with_several_pictures(model):
    stock, defaults, paths = model("klein")
    pipe, other = load(paths), PHOTO.rotate(90)
    expected = theirs(stock, **defaults, image=[PHOTO, other], **SIZE)
    assert_same_pictures(pipe("a fox", reference=[PHOTO, other], **SIZE), expected)
    (edited,) = pipe("a fox", init_image=PHOTO, reference=other, **SIZE)
    assert_same_pictures([edited], expected)
    assert "Denoising" not in edited.info["parameters"]
    with pytest.raises(InputError, match="no --strength without --mask"):
        pipe("a fox", init_image=PHOTO, strength=0.5)


def test_a_kontext_folder_edits_its_picture(tmp_path, monkeypatch):
    monkeypatch.setattr("diffusers.pipelines.flux.pipeline_flux_kontext.PREFERRED_KONTEXT_RESOLUTIONS", [(32, 32)])
    torch.manual_seed(0)
    diffusers.FluxKontextPipeline(**census.flux()[0].components).save_pretrained(tmp_path)
    expected = theirs(
        diffusers.FluxKontextPipeline.from_pretrained(tmp_path),
        image=PHOTO,
        num_inference_steps=2,
        max_area=1024,
        **SIZE,
    )
    assert_same_pictures(sdgraph.load(tmp_path, use_graph=False)("a fox", init_image=PHOTO, steps=2, **SIZE), expected)


@pytest.mark.parametrize("kind", ["lora", "lokr", "loha"])
def test_a_lora_on_a_quantised_file(model, tmp_path, kind):
    (_, _, paths), layer = model("z_image"), "layers.0.attention"
    quantize_file(paths[0], small := tmp_path / "base.gguf", "q8_0")
    down, up, first, second = torch.randn(2, 256) / 8, torch.randn(256, 2), torch.randn(4, 4), torch.randn(64, 64) / 8
    factors, change = {
        "lora": ({"lora_A.weight": down, "lora_B.weight": up}, up @ down),
        "lokr": ({"lokr_w1": first, "lokr_w2": second}, torch.kron(first, second)),
        "loha": ({f"hada_w{n}_{side}": t * 1 for n in "12" for side, t in (("a", up), ("b", down))}, (up @ down) ** 2),
    }[kind]
    save_file(
        {f"diffusion_model.{layer}.to_out.0.{k}": v for k, v in factors.items()}, lora := tmp_path / "l.safetensors"
    )
    merged = {key: value * 1 for key, value in read_weights(small).items()}
    merged[f"{layer}.out.weight"] += 0.5 * change
    save_file(merged, wide := tmp_path / "merged.safetensors")
    companions = {"text_encoder": paths[1], "vae": paths[2], "tokenizer": paths[0].parents[1] / "tokenizer"}
    graphs = {"use_graph": kind == "lokr", "precision": "full", "strict": True}
    pipe = sdgraph.load(small, device="cpu", loras=[(lora, 2.0)], **graphs, **companions)
    strong = pipe("a fox", steps=2, **SIZE)
    captures = [stage["captures"] for stage in pipe.runner.report()["stages"]]
    pipe.set_loras([(lora, 0.5)])
    expected = sdgraph.load(wide, device="cpu", use_graph=False, **companions)("a fox", steps=2, **SIZE)
    assert_same_pictures(pipe("a fox", steps=2, **SIZE), expected)
    assert captures == [stage["captures"] for stage in pipe.runner.report()["stages"]]
    assert np.abs(np.asarray(strong[0], float) - np.asarray(expected[0])).mean() > 0.5
    assert type(pipe._pipeline.transformer.layers[0].attention.to_out[0].weight) is QuantizedWeight
    pipe.set_loras([])
    assert type(pipe._pipeline.transformer.layers[0].attention.to_out[0]) is torch.nn.Linear


def test_inspect(model, checkpoint, capsys):
    _, _, paths = model("klein")
    for file, flags, lines in [
        (
            paths[0],
            [],
            [
                "the transformer of FLUX.2 klein",
                "in F32",
                "4 steps",
                "a Qwen3 text encoder of width 32",
                "GB of memory",
            ],
        ),
        (paths[0], ["--models_dir", paths[0].parents[1]], [f"goes with {paths[1]}", f"goes with {paths[2]}"]),
        (paths[1], [], ["goes to --text_encoder, with FLUX.2 klein or Z-Image"]),
        (checkpoint("sd1"), [], ["a Stable Diffusion UNet", "a VAE with 4 latent channels", "goes to --ckpt"]),
    ]:
        assert run("inspect", file, *flags) == 0
        said = capsys.readouterr().out
        assert all(line in said for line in lines), said


@pytest.mark.slow
def test_flux_from_gguf_files(tmp_path):
    """diffusers' conversion of FLUX.1's keys knows only its real width, so this has two blocks of that."""
    torch.manual_seed(0)
    config = transformers.CLIPTextConfig(
        hidden_size=768, intermediate_size=32, num_hidden_layers=1, num_attention_heads=12
    )
    clip, vae = transformers.CLIPTextModel(config).eval(), parts.flux_vae().eval()
    save_file(
        {f"text_model.{key.removeprefix('text_model.')}": value for key, value in clip.state_dict().items()},
        tmp_path / "c.safetensors",
    )
    save_file(parts.original_vae(vae), tmp_path / "v.safetensors")
    t5, model = gguf_files.t5_gguf(tmp_path / "t.gguf"), gguf_files.flux_q4_0(tmp_path / "f.gguf")
    encoders = [tmp_path / "t.gguf", tmp_path / "c.safetensors"]
    pipe = sdgraph.load(
        tmp_path / "f.gguf", text_encoder=encoders, vae=tmp_path / "v.safetensors", device="cpu", use_graph=False
    )
    words = (
        tokenizer_for(parts_in(encoders[1])[0], None),
        transformers.AutoTokenizer.from_pretrained("google-t5/t5-small"),
    )
    assert words[0]("a photo of a cat").input_ids == [49406, 320, 1125, 539, 320, 2368, 49407]
    stock = diffusers.FluxPipeline(
        diffusers.FlowMatchEulerDiscreteScheduler(), vae, clip, words[0], t5, words[1], model
    )
    expected = theirs(stock, num_inference_steps=1, max_sequence_length=256, height=16, width=16)
    assert_same_pictures(pipe("a fox", steps=1, height=16, width=16), expected)
    with pytest.raises(InputError, match="FLUX.1 schnell.* has no --scale"):
        pipe("a fox", scale=3.5)


@pytest.mark.slow
@pytest.mark.parametrize(
    "name", ["z_image", "flux2", "flux3_distilled", "qwen_image21", "krea2", "sd35", "ltx23", "h3"]
)
@pytest.mark.parametrize("trainer", ["kohya", "ai-toolkit"])
def test_a_lora_may_name_every_layer_as_the_models_file_does(model, tmp_path, name, trainer):
    """The LoRA's change must land where the same change to the file would, through every split and swap of rows."""
    (part, *_), factors = parts_in(model(name)[2][0]), {}
    state, network = load_file(part.path), load_network(part, {}, torch.float32)
    for key in [key for key in state if key.startswith(part.prefix) and key.endswith(".weight")]:
        layer = key.removeprefix(part.prefix).removesuffix(".weight")
        if state[key].dim() == 2 and "connector" not in key:
            down, up = torch.randn(1, state[key].shape[1]), torch.randn(len(state[key]), 1)
            state[key] = state[key] + up @ down / 2
            if trainer == "kohya":
                roles = {"lora_down.weight": down, "lora_up.weight": up, "alpha": torch.tensor(0.5)}
                factors |= {f"lora_unet_{layer.replace('.', '_')}.{role}": value for role, value in roles.items()}
            else:
                factors |= {f"diffusion_model.{layer}.lokr_w1": up / 2, f"diffusion_model.{layer}.lokr_w2": down}
    save_file(state, merged := tmp_path / "merged.safetensors"), save_file(factors, lora := tmp_path / "l.safetensors")
    pipeline = SimpleNamespace(transformer=network, components={"transformer": network})
    DiffusersLoras(pipeline, part).set([LoraUse.of(lora, 1.0)])
    torch.testing.assert_close(network.state_dict(), load_network(parts_in(merged)[0], {}, torch.float32).state_dict())


def test_a_lora_for_a_language_model_and_a_quantised_fused_layer(model, tmp_path):
    (_, _, paths), factors = model("z_image"), {}
    quantize_file(paths[0], small := paths[0].with_name("fused.gguf"), "q8_0")
    shutil.copytree(paths[0].parents[1], tmp_path, dirs_exist_ok=True)
    merged = [tmp_path / path.relative_to(paths[0].parents[1]) for path in paths]
    for source, target, owner, layer in [
        (small, merged[0], "unet", "layers.0.attention.qkv"),
        (paths[1], merged[1], "te", "model.layers.0.mlp.down_proj"),
    ]:
        state = {key: value * 1 for key, value in read_weights(source).items()}
        down, up = torch.randn(2, state[f"{layer}.weight"].shape[1]) / 8, torch.randn(len(state[f"{layer}.weight"]), 2)
        name = f"lora_{owner}_{layer.replace('.', '_')}"
        factors |= {f"{name}.lora_down.weight": down, f"{name}.lora_up.weight": up}
        save_file(state | {f"{layer}.weight": state[f"{layer}.weight"] + up @ down}, target)
    save_file(factors, lora := tmp_path / "l.safetensors")
    ours = load([small, *paths[1:]], loras=[lora])("a fox", steps=2, **SIZE)
    assert_same_pictures(ours, load(merged)("a fox", steps=2, **SIZE))
    small.unlink()


@pytest.mark.slow
@pytest.mark.parametrize(
    "name, kind",
    [
        ("qwen_image", "QwenImageImg2Img"),
        ("qwen_image", "QwenImageInpaint"),
        ("qwen_image", "QwenImageEditPlus"),
        ("sd35", "StableDiffusion3Img2Img"),
        ("sd35", "StableDiffusion3Inpaint"),
        ("klein", "Flux2KleinInpaint"),
    ],
)
def test_the_other_tasks_of_a_family(model, name, kind, monkeypatch):
    downloads.narrow_encoders(monkeypatch)
    for constant in ("VAE_IMAGE_SIZE", "CONDITION_IMAGE_SIZE"):
        monkeypatch.setattr(f"diffusers.pipelines.qwenimage.pipeline_qwenimage_edit_plus.{constant}", 64 * 64)
    (stock, defaults, paths), side = model(name), 64 if name != "sd35" else 32
    photo, mask, size = PHOTO.resize((side, side)), MASK.resize((side, side)), {"height": side, "width": side}
    more = (
        {"is_distilled": True}
        if name == "klein"
        else {"processor": parts.qwen_vl(2, 1, 256)[1]}
        if "Edit" in kind
        else {}
    )
    stock = getattr(diffusers, f"{kind}Pipeline")(**stock.components, **more)
    given = {} if "Edit" in kind else {"strength": 0.75}
    keywords = (
        defaults | {"num_inference_steps": 4, "image": photo} | ({"mask_image": mask} if "Inpaint" in kind else {})
    )
    (expected,) = theirs(stock, **keywords, **given, **size)
    given |= (
        {"reference": photo} if "Edit" in kind else {"init_image": photo, "mask": mask if "Inpaint" in kind else None}
    )
    expected = Image.composite(expected, photo, mask) if "Inpaint" in kind else expected
    assert_same_pictures(load_from_folder(paths)("a fox", steps=4, **given, **size), [expected])
