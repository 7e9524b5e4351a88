"""Checkpoints and yamls in, library networks out. Private."""
