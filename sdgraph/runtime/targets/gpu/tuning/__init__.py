"""Rewrites that are made only where they prove faster on this card."""
