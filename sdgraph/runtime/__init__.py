"""Capture and replay of any module; knows nothing of diffusion. Private."""
