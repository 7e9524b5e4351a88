"""Tracing, and the passes that suit any device."""
