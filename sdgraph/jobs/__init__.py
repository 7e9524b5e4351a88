"""Runs of many pictures: scheduling, saving and resuming. No torch."""
