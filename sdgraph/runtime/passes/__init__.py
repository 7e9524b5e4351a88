"""Graph rewrites that suit any device."""
