"""Graph rewrites that keep the result, up to rounding. Private."""
