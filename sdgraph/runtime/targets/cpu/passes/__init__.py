"""Rewrites onto the C kernels and oneDNN."""
