"""Quantised weights: their formats, and how PyTorch computes with them. The CPU's C kernels are in `runtime/`."""
