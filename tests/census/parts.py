"""Tiny networks that several pipelines share."""

import diffusers
import torch
import transformers


def tokenizer():
    """It needs no files."""
    return transformers.ByT5Tokenizer(model_max_length=16)


def clip(kind=transformers.CLIPTextModel, width=16):
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 16, "vocab_size": 400}
    tokens = {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": 1}
    return kind(transformers.CLIPTextConfig(num_hidden_layers=2, num_attention_heads=2, **sizes, **tokens))


def t5(width=16):
    config = transformers.T5Config(vocab_size=400, d_model=width, d_kv=4, d_ff=16, num_layers=1, num_heads=2)
    return transformers.T5EncoderModel(config)


def vae(**options):
    blocks = {"down_block_types": ["DownEncoderBlock2D"] * 2, "up_block_types": ["UpDecoderBlock2D"] * 2}
    return diffusers.AutoencoderKL(block_out_channels=[8, 8], norm_num_groups=4, **blocks | options)


def picture(size=16):
    return torch.rand(1, 3, size, size)
