"""Trains the bundled demo model. Not part of the installed package."""
