"""Timing and golden files. Private."""
