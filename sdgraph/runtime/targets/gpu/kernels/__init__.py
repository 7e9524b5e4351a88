"""Triton kernels, and torch's own kernels called by name."""
