"""Diffusers' own pipelines with the reference models' weights: the independent side of a comparison."""

import functools
import gzip
import importlib.machinery
import importlib.util
import sys

import diffusers
import open_clip.tokenizer
import torch
import transformers

import sdgraph
from sdgraph.formats.config import read_config
from sdgraph.models import keymap
from sdgraph.models.checkpoint import count_numbered, read_weights
from sdgraph.models.filling import Dtypes
from sdgraph.models.infer import text_weights
from sdgraph.models.loader import assemble
from tests import reference

PROMPT = "two red foxes asleep in fresh snow"
SCHEDULE = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear", "steps_offset": 1}


@functools.cache
def tokenizer(padding="<|endoftext|>"):
    own = open_clip.SimpleTokenizer()
    vocabulary = {token: number for token, number in own.encoder.items() if number < 49406}
    vocabulary |= {"<|startoftext|>": 49406, "<|endoftext|>": 49407}
    with gzip.open(open_clip.tokenizer.default_bpe(), "rt", encoding="utf-8") as file:
        merges = [tuple(line.split()) for line in file.read().split("\n")[1 : 49152 - 256 - 2 + 1]]
    return transformers.CLIPTokenizer(vocabulary, merges, pad_token=padding, model_max_length=77)


def text_encoder(weights, kind, projected=False, skip=0):
    weights = text_weights(weights, kind)
    width = next(value for key, value in weights.items() if "token_embedding" in key).shape[1]
    config = transformers.CLIPTextConfig(
        hidden_size=width,
        intermediate_size=4 * width,
        projection_dim=width,
        num_attention_heads=width // 64,
        num_hidden_layers=count_numbered(weights, "encoder.layers." if kind == "clip" else "transformer.resblocks.")
        - skip,
        hidden_act="quick_gelu" if kind == "clip" else "gelu",
    )
    model = (transformers.CLIPTextModelWithProjection if projected else transformers.CLIPTextModel)(config)
    for key, value in model.state_dict().items():
        key = key.removeprefix("text_model.")
        if key == "text_projection.weight":
            value.copy_(weights["text_projection"].T)
        else:
            name, third = (key, None) if kind == "clip" else keymap.open_clip_key(key)
            value.copy_(weights[name] if third is None else weights[name].chunk(3)[third])
    return model.eval()


def pipeline(name, path, config=None):
    weights = {key: value.clone() for key, value in read_weights(path).items()}
    spec = read_config(config or reference.config(name))
    model = assemble(weights, path, spec, lambda spec: Dtypes(), None)
    model.vae.register_to_config(scaling_factor=spec.scale_factor)
    model.unet.register_to_config(sample_size=64, addition_time_embed_dim=spec.size_embedding_dim)
    parts = {"vae": model.vae, "unet": model.unet, "tokenizer": tokenizer()}
    if name == "sdxl":
        model.unet.add_time_proj.num_channels = spec.size_embedding_dim
        pipe = diffusers.StableDiffusionXLPipeline(
            text_encoder=text_encoder(weights, "clip"),
            text_encoder_2=text_encoder(weights, "open_clip", projected=True),
            tokenizer_2=tokenizer("!"),
            scheduler=diffusers.EulerDiscreteScheduler(**SCHEDULE, timestep_spacing="trailing"),
            add_watermarker=False,
            **parts,
        )
    else:
        prediction = {"eps": "epsilon", "v": "v_prediction"}[spec.prediction]
        pipe = diffusers.StableDiffusionPipeline(
            text_encoder=text_encoder(weights, spec.text[0].kind, skip=spec.text[0].skip),
            scheduler=diffusers.DDIMScheduler(
                **SCHEDULE, clip_sample=False, set_alpha_to_one=False, prediction_type=prediction
            ),
            safety_checker=None,
            feature_extractor=None,
            requires_safety_checker=False,
            **parts | ({} if name == "sd1" else {"tokenizer": tokenizer("!")}),
        )
    pipe.set_progress_bar_config(disable=True)
    return pipe


def as_kind(kind, pipe, **more):
    """Another of diffusers' pipelines around the same networks."""
    other = kind.from_pipe(pipe, **more)
    other.set_progress_bar_config(disable=True)
    return other


@functools.cache
def k_diffusion():
    """Its samplers alone: the package's own imports are those of a training script."""
    spec = importlib.machinery.ModuleSpec("k_diffusion", None, is_package=True)
    spec.submodule_search_locations = importlib.util.find_spec("k_diffusion").submodule_search_locations
    sys.modules["k_diffusion"] = importlib.util.module_from_spec(spec)
    return importlib.import_module("k_diffusion.sampling"), importlib.import_module("k_diffusion.external")


def load_ours(checkpoint, name="sd1", use_graph=False, **options):
    options = {"device": "cpu", "precision": "full", "strict": True} | options
    return sdgraph.load(checkpoint(name), reference.config(name), use_graph=use_graph, **options)


def captures(pipe, backend="fx"):
    """The names of the stages, once for each capture. None may have fallen back."""
    reference.assert_ran_on(report := pipe.runner.report(), backend)
    return sorted(stage["stage"] for stage in report["stages"] for _ in range(stage["captures"]))


def draw(pipe, prompt=PROMPT, steps=4, seed=42, **options):
    """Pixels are truncated, as in the original code; diffusers' own PIL output rounds them."""
    settings = {"num_inference_steps": steps, "guidance_scale": 5.0, "height": 64, "width": 64, "output_type": "np"}
    images = pipe(prompt, generator=torch.Generator().manual_seed(seed), **settings | options).images
    return images if isinstance(images, torch.Tensor) else list((images * 255).astype("uint8"))


def draw_ours(pipe, prompt=PROMPT, **options):
    return pipe(prompt, **{"steps": 4, "scale": 5.0, "height": 64, "width": 64} | options)


def write_lora(pipe, path, seed=0, rank=3, alpha=None, style="kohya"):
    """A LoRA on the attention projections of the UNet and every text encoder, and on some convolutions."""
    from safetensors.torch import save_file

    generator, tensors = torch.Generator().manual_seed(seed), {}
    owners = {"unet": "unet", "text_encoder": "te"}
    if hasattr(pipe, "text_encoder_2"):
        owners |= {"text_encoder": "te1", "text_encoder_2": "te2"}
    for owner, short in owners.items():
        for name, layer in getattr(pipe, owner).named_modules():
            if not name.endswith(("to_q", "to_k", "to_v", "to_out.0", "conv1", "q_proj", "v_proj", "fc1")):
                continue
            name = name if owner == "unet" else f"text_model.{name.removeprefix('text_model.')}"
            outputs, *rest = layer.weight.shape
            down = torch.randn(rank, *rest, generator=generator) / layer.weight[0].numel() ** 0.5
            up = torch.randn(outputs, rank, *[1] * (len(rest) - 1), generator=generator) / 8
            if style == "kohya":
                key = f"lora_{short}_{name.replace('.', '_')}"
                tensors |= {f"{key}.lora_down.weight": down, f"{key}.lora_up.weight": up}
                tensors[f"{key}.alpha"] = torch.tensor(float(alpha or rank))
            else:
                tensors |= {f"{owner}.{name}.lora_A.weight": down, f"{owner}.{name}.lora_B.weight": up}
    save_file(tensors, path)
    return path
