"""LazyDevice-tensor devices: PyTorch's own, XLA and Tenstorrent."""
