"""CUDA, ROCm, XPU and MPS."""
