"""Samplers and schedules as tables of coefficients. No torch."""
