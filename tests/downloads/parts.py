"""The text encoders, tokenizers and VAEs that several families share, and their published keys."""

import re
from collections import defaultdict

import diffusers
import tokenizers
import torch
import transformers

from sdgraph.models import keymap

TEMPLATE = "<|im_start|>{{ messages[0].content if messages[0].content is string else 'system' }}<|im_end|>"
LETTERS = [*sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet()), "fo", "fox"]
MERGES, SPECIALS = [("f", "o"), ("fo", "x")], ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
SPECIALS += ["<|vision_start|>", "<|vision_end|>", "<|image_pad|>", "<|video_pad|>"]
# The tests' encoders are narrower than the published ones.
NARROWED = {768: 64, 1280: 128, 3840: 128}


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


def _vae(kind, widths=(32, 32), **options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return kind(**blocks, block_out_channels=widths, layers_per_block=1, **options)


def flux_vae():
    plain = {"use_quant_conv": False, "use_post_quant_conv": False}
    return _vae(diffusers.AutoencoderKL, latent_channels=16, scaling_factor=0.3611, shift_factor=0.1159, **plain)


def original_vae(vae):
    state = {keymap.vae_key(key, 2): value for key, value in vae.state_dict().items()}
    return {
        key: value[..., None, None] if ".attn_1." in key and value.dim() == 2 else value for key, value in state.items()
    }


def t5_tokenizer():
    pieces = ["<pad>", "</s>", "<unk>", "▁", *"abcdefghijklmnopqrstuvwxyz"]
    return transformers.T5Tokenizer([(piece, -1.0) for piece in pieces], extra_ids=0)


def t5(name="T5", width=32):
    sizes = {"d_model": width, "d_kv": 8, "d_ff": 32, "num_layers": 2, "num_heads": 2, "vocab_size": 40}
    config = getattr(transformers, f"{name}Config")(**sizes, feed_forward_proj="gated-gelu")
    return getattr(transformers, f"{name}EncoderModel")(config)


def qwen_vl(version, depth, width=32):
    """Return the encoder, its processor, and its weights under ComfyUI's names."""
    tokenizer, text = qwen_tokenizer(), _language(width, depth) | {"rms_norm_eps": 1e-6}
    tokens = {"image": "image_pad", "video": "video_pad", "vision_start": "vision_start"}
    ids = {f"{name}_token_id": tokenizer.convert_tokens_to_ids(f"<|{token}|>") for name, token in tokens.items()}
    vision = {"hidden_size": 64, "intermediate_size": 16, "num_heads": 16, "out_hidden_size": width}
    if version == 3:
        text |= {"head_dim": 128, "rope_parameters": {"rope_theta": 5e6, "mrope_section": [24, 20, 20]}}
        vision |= {"depth": 24, "deepstack_visual_indexes": [5, 11, 17], "num_position_embeddings": 16}
        size = {"shortest_edge": 65536, "longest_edge": 16777216}
        pictures = transformers.Qwen2VLImageProcessor(size=size, patch_size=16, image_mean=0.5, image_std=0.5)
        processor = transformers.Qwen3VLProcessor(pictures, tokenizer, transformers.Qwen3VLVideoProcessor(), TEMPLATE)
    else:
        text |= {"rope_parameters": {"rope_type": "default", "rope_theta": 1e6, "mrope_section": [16, 24, 24]}}
        vision |= {"depth": 1}
        pictures, videos = transformers.Qwen2VLImageProcessor(), transformers.Qwen2VLVideoProcessor()
        processor = transformers.Qwen2VLProcessor(pictures, tokenizer, videos)
    name = "Qwen3VL" if version == 3 else "Qwen2_5_VL"
    config = getattr(transformers, f"{name}Config")(text_config=text, vision_config=vision, **ids)
    encoder = getattr(transformers, f"{name}ForConditionalGeneration")(config)
    rules = [(r"language_model\.", ""), *[(r"^model\.visual", "visual")] * (version != 3)]
    return encoder, processor, renamed(encoder.state_dict(), *rules)


def wan_vae_keys(vae):
    rules = [("^quant_conv", "conv1"), ("^post_quant_conv", "conv2")]
    if vae.config.get("is_residual"):
        rules += [(r"(down|up)_blocks\.(\d)\.resnets", r"\1samples.\2.\1samples")]
        rules += [(r"down_blocks\.(\d)\.downsampler", r"downsamples.\1.downsamples.2")]
        rules += [(r"up_blocks\.(\d)\.upsampler", r"upsamples.\1.upsamples.3")]
    rules += [("down_blocks", "downsamples")]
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
    return renamed(vae.state_dict(), *rules)
