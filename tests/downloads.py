"""Small seeded models as people download them: separate files, with the published keys. Each comes with diffusers'
own pipeline of the same networks."""

import re
from collections import defaultdict

import diffusers
import gguf
import tokenizers
import torch
import transformers
from diffusers import FlowMatchEulerDiscreteScheduler as Flow
from safetensors.torch import save_file

from sdgraph.models import keymap

TEMPLATE = "<|im_start|>{{ messages[0].content }}<|im_end|>"
LETTERS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "fo", "fox"]
MERGES, SPECIALS = [("f", "o"), ("fo", "x")], ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]


def qwen_tokenizer():
    tokenizer = transformers.Qwen2Tokenizer({text: n for n, text in enumerate(LETTERS)}, MERGES, chat_template=TEMPLATE)
    tokenizer.add_tokens(SPECIALS)
    return tokenizer


def _language(width, depth):
    sizes = {"hidden_size": width, "intermediate_size": 32, "num_hidden_layers": depth, "vocab_size": 300}
    return sizes | {"num_attention_heads": 2, "num_key_value_heads": 1, "initializer_range": 0.2}


def qwen3(depth):
    rope = {"rope_type": "default", "rope_theta": 1e6}
    return transformers.Qwen3ForCausalLM(
        transformers.Qwen3Config(**_language(32, depth), head_dim=128, rope_parameters=rope)
    )


def renamed(state, *rules):
    """A rule's replacement may end in "#n". Such tensors are joined by rows, in the order of n."""
    joined = defaultdict(dict)
    for key, value in state.items():
        for pattern, replacement in rules:
            key = re.sub(pattern, replacement, key)
        order = re.search(r"#(\w)", key)
        joined[re.sub(r"#\w", "", key)][order[1] if order else ""] = value.clone()
    return {
        key: torch.cat([parts[n] for n in sorted(parts)]) if len(parts) > 1 else parts[min(parts)]
        for key, parts in joined.items()
    }


def _vae(kind, **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return kind(**blocks, block_out_channels=(32, 32), layers_per_block=1, **options)


def flux_vae():
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    return _vae(diffusers.AutoencoderKL, latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, **plain)


def original_vae(vae):
    state = {keymap.vae_key(key, 2): value for key, value in vae.state_dict().items()}
    return {
        key: value[..., None, None] if ".attn_1." in key and value.dim() == 2 else value for key, value in state.items()
    }


def z_image():
    model = diffusers.ZImageTransformer2DModel(
        dim=256, n_layers=2, n_refiner_layers=1, n_heads=2, n_kv_heads=2, cap_feat_dim=32
    )
    for token in (model.x_pad_token, model.cap_pad_token):
        torch.nn.init.normal_(token)
    pipe = diffusers.ZImagePipeline(Flow(shift=3.0), flux_vae(), qwen3(3), qwen_tokenizer(), model)
    rules = (r"^all_(\w+)\.2-1", r"\1"), (r"to_out\.0", "out"), (r"norm_([qk])", r"\1_norm")
    rules += (("to_q", "qkv#0"), ("to_k", "qkv#1"), ("to_v", "qkv#2"))
    files = renamed(model.state_dict(), *rules), pipe.text_encoder.state_dict(), original_vae(pipe.vae)
    return pipe, files, {"num_inference_steps": 8, "guidance_scale": 0.0}


def klein():
    sizes = {"num_layers": 1, "num_single_layers": 1, "num_attention_heads": 2, "joint_attention_dim": 96}
    model, vae = diffusers.Flux2Transformer2DModel(**sizes, guidance_embeds=False), _vae(diffusers.AutoencoderKLFlux2)
    vae.bn.running_mean.normal_(), vae.bn.running_var.uniform_(0.5, 2)
    pipe = diffusers.Flux2KleinPipeline(Flow(use_dynamic_shifting=True), vae, qwen3(28), qwen_tokenizer(), model, True)
    state = model.state_dict()
    state["norm_out.linear.weight"] = torch.cat(state["norm_out.linear.weight"].chunk(2)[::-1])
    rules = [("x_embedder", "img_in"), ("context_embedder", "txt_in"), (r"(modulation\w*)\.linear", r"\1.lin")]
    rules += [
        (r".*timestep_embedder\.linear_1", "time_in.in_layer"),
        (r".*timestep_embedder\.linear_2", "time_in.out_layer"),
    ]
    rules += [(r"^proj_out", "final_layer.linear"), (r"^norm_out\.linear", "final_layer.adaLN_modulation.1")]
    rules += [("single_transformer_blocks", "single_blocks"), ("transformer_blocks", "double_blocks")]
    rules += [
        (r"attn\.to_qkv_mlp_proj", "linear1"),
        (r"attn\.to_out\.w", "linear2.w"),
        (r"attn\.to_out\.0", "img_attn.proj"),
    ]
    rules += [(r"attn\.to_add_out", "txt_attn.proj"), (r"\.ff\.", ".img_mlp."), (r"\.ff_context\.", ".txt_mlp.")]
    rules += [("linear_in", "0"), ("linear_out", "2")]
    for number, (letter, name) in enumerate({"q": "query", "k": "key", "v": "value"}.items()):
        rules += [
            (rf"\.attn\.to_{letter}\.", f".img_attn.qkv#{number}."),
            (rf"\.attn\.add_{letter}_proj", f".txt_attn.qkv#{number}"),
        ]
        rules += [(rf"(single_blocks\.\d+)\.attn\.norm_{letter}\.weight", rf"\1.norm.{name}_norm.scale")]
        rules += [(rf"\.attn\.norm_{letter}\.weight", f".img_attn.norm.{name}_norm.scale")]
        rules += [(rf"\.attn\.norm_added_{letter}\.weight", f".txt_attn.norm.{name}_norm.scale")]
    files = renamed(state, *rules), pipe.text_encoder.state_dict(), vae.state_dict()
    return pipe, files, {"num_inference_steps": 4, "guidance_scale": 1.0}


def qwen_image():
    rope = {"rope_type": "default", "mrope_section": [16, 24, 24], "rope_theta": 1e6}
    vision = {"depth": 1, "hidden_size": 16, "intermediate_size": 16, "num_heads": 2, "out_hidden_size": 256}
    text = _language(256, 2) | {"rope_parameters": rope, "rms_norm_eps": 1e-6}
    encoder = transformers.Qwen2_5_VLForConditionalGeneration(
        transformers.Qwen2_5_VLConfig(text_config=text, vision_config=vision)
    )
    model = diffusers.QwenImageTransformer2DModel(num_layers=1, num_attention_heads=1, joint_attention_dim=256)
    flow = Flow(use_dynamic_shifting=True, max_image_seq_len=8192, max_shift=0.9, shift_terminal=0.02)
    pipe = diffusers.QwenImagePipeline(
        flow, diffusers.AutoencoderKLQwenImage(base_dim=4), encoder, qwen_tokenizer(), model
    )
    rules = [("^quant_conv", "conv1"), ("^post_quant_conv", "conv2"), ("down_blocks", "downsamples")]
    rules += [(r"up_blocks\.(\d)\.resnets\.(\d)", lambda found: f"upsamples.{4 * int(found[1]) + int(found[2])}")]
    rules += [(r"up_blocks\.(\d)\.upsamplers\.0", lambda found: f"upsamples.{4 * int(found[1]) + 3}")]
    rules += [
        (r"mid_block\.resnets\.(\d)", lambda found: f"middle.{2 * int(found[1])}"),
        (r"mid_block\.attentions\.0", "middle.1"),
    ]
    rules += [
        (rf"(\d)\.{name}", rf"\1.residual.{n}") for name, n in (("norm1", 0), ("conv1", 2), ("norm2", 3), ("conv2", 6))
    ]
    rules += [("conv_shortcut", "shortcut"), ("conv_in", "conv1"), ("norm_out", "head.0"), ("conv_out", "head.2")]
    language = renamed(encoder.state_dict(), (r"^model\.visual", "visual"), (r"language_model\.", ""))
    files = model.state_dict(), language, renamed(pipe.vae.state_dict(), *rules)
    return pipe, files, {"num_inference_steps": 20, "true_cfg_scale": 4.0, "negative_prompt": " "}


FAMILIES = {"z_image": z_image, "klein": klein, "qwen_image": qwen_image}
FOLDERS = ("diffusion_models", "text_encoders", "vae")


def write(name, folder):
    """Return the pipeline, its keywords for the family's defaults, and the paths of the three files."""
    torch.manual_seed(0)
    pipe, files, defaults = FAMILIES[name]()
    pipe.set_progress_bar_config(disable=True)
    paths = [folder / kind / f"{name}_{number}.safetensors" for number, kind in enumerate(FOLDERS)]
    for path, state in zip(paths, files, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        save_file({key: value.contiguous().clone() for key, value in state.items()}, path)
    for network in (pipe.transformer, pipe.text_encoder, pipe.vae):
        network.eval()
    pipe.tokenizer.save_pretrained(folder / "tokenizer")
    return pipe, defaults, paths


def write_qwen3_gguf(path, encoder):
    """As llama.cpp writes it: with its names for the weights, and with the vocabulary."""
    names, writer = gguf.get_tensor_name_map(gguf.MODEL_ARCH.QWEN3, 64), gguf.GGUFWriter(path, "qwen3")
    writer.add_token_list([*LETTERS, *SPECIALS, "[PAD299]"])
    writer.add_token_types([1] * len(LETTERS) + [3] * len(SPECIALS) + [5])
    writer.add_token_merges([" ".join(pair) for pair in MERGES])
    writer.add_chat_template(TEMPLATE)
    for key, value in encoder.state_dict().items():
        writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), value.numpy())
    _finish(writer)
    return path


def _finish(writer):
    writer.write_header_to_file(), writer.write_kv_data_to_file(), writer.write_tensors_to_file(), writer.close()


def t5_gguf(path):
    config = transformers.T5Config(
        d_model=32, d_kv=8, d_ff=32, num_layers=2, num_heads=2, feed_forward_proj="gated-gelu"
    )
    encoder, writer = transformers.T5EncoderModel(config).eval(), gguf.GGUFWriter(path, "t5encoder")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.T5ENCODER, 2)
    for key, value in encoder.state_dict().items():
        if "embed_tokens" not in key:
            writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), value.numpy())
    _finish(writer)
    return encoder


def flux_q4_0(path):
    """Write FLUX.1 schnell with one block of each kind, and return it as diffusers loads that file."""
    width, kind, writer = 3072, gguf.GGMLQuantizationType.Q4_0, gguf.GGUFWriter(path, "flux")
    layers = {"img_in": (1, 64), "txt_in": (1, 32), "time_in.in_layer": (1, 256), "vector_in.in_layer": (1, 768)}
    layers |= dict.fromkeys(("time_in.out_layer", "vector_in.out_layer"), (1, width))
    layers |= {"final_layer.linear": (64 / width, width), "final_layer.adaLN_modulation.1": (2, width)}
    layers |= {"single_blocks.0.linear1": (7, width), "single_blocks.0.linear2": (1, 5 * width)}
    layers |= {"single_blocks.0.modulation.lin": (3, width)}
    for stream in ("double_blocks.0.img", "double_blocks.0.txt"):
        sizes = {
            "mod.lin": (6, width),
            "attn.qkv": (3, width),
            "attn.proj": (1, width),
            "mlp.0": (4, width),
            "mlp.2": (1, 4 * width),
        }
        layers |= {f"{stream}_{name}": size for name, size in sizes.items()}
    for name, (widths, inputs) in layers.items():
        rows, outputs = gguf.quantize((torch.randn(251, inputs) / inputs**0.5 / 2).numpy(), kind), round(widths * width)
        writer.add_tensor(f"{name}.weight", rows[torch.randint(251, (outputs,))], raw_dtype=kind)
        writer.add_tensor(f"{name}.bias", (torch.randn(outputs) / 10).numpy())
    for block in ("double_blocks.0.img_attn", "double_blocks.0.txt_attn", "single_blocks.0"):
        for part in ("query", "key"):
            writer.add_tensor(f"{block}.norm.{part}_norm.scale", (1 + torch.randn(128) / 10).numpy())
    _finish(writer)
    with torch.device("meta"):
        diffusers.FluxTransformer2DModel(num_layers=1, num_single_layers=1, joint_attention_dim=32).save_config(
            path.parent
        )
    settings = diffusers.GGUFQuantizationConfig(compute_dtype=torch.float32)
    return diffusers.FluxTransformer2DModel.from_single_file(
        str(path), config=str(path.parent), quantization_config=settings
    )
