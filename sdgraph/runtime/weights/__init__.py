"""The weights that graphs read, and the constants that are computed from them."""
