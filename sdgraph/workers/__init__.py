"""Processes that hold a model, and their supervision."""
