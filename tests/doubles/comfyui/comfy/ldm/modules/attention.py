import psutil
import torch


def attention_pytorch(q, k, v):
    return torch.nn.functional.scaled_dot_product_attention(q, k, v)


def attention_sub_quad(q, k, v):
    rows = 4096 if psutil.virtual_memory().available else 1
    parts = [(part @ k.mT / q.shape[-1] ** 0.5).softmax(-1) @ v for part in q.split(rows, -2)]
    return torch.cat(parts, -2)


optimized_attention = attention_sub_quad
