"""GGUF files, as llama.cpp and stable-diffusion.cpp write them."""

import diffusers
import gguf
import torch
import transformers

from .parts import LETTERS, MERGES, SPECIALS, TEMPLATE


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


def write_language_model(path, architecture, encoder):
    """llama.cpp stores Gemma's norms with 1 added, and Llama's Q and K with each head's halves interleaved."""
    names, writer = gguf.get_tensor_name_map(architecture, 64), gguf.GGUFWriter(path, architecture.name.lower())
    for key, value in encoder.state_dict().items():
        if architecture == gguf.MODEL_ARCH.GEMMA3 and key.endswith("norm.weight"):
            value = value + 1
        if architecture == gguf.MODEL_ARCH.LLAMA and key.endswith(("q_proj.weight", "k_proj.weight")):
            value = value.reshape(-1, 2, 64, value.shape[1]).swapaxes(1, 2).reshape(value.shape)
        writer.add_tensor(names.get_name(f"model.{key}", try_suffixes=(".weight",)), value.numpy())
    _finish(writer)
    return path
