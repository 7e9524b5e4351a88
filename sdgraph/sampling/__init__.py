"""Noise schedules, solver tables and the sampler step. Private."""
